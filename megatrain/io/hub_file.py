"""Reading parts of a file on the Hugging Face Hub with no call to its API, whose rate limit is low."""

from urllib.parse import urlsplit

from megatrain.io import storage


class HubFile:
    """It takes the place of `HfFileSystem`, which also reads 5 MiB past every request."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._location: str | None = None

    def unstrip_protocol(self, path: str) -> str:
        return f"hf://{path}"

    def cat_file(self, path: str, start: int, end: int) -> bytes:
        """The Hub redirects to its storage, and that address serves until it expires."""
        from huggingface_hub import get_session
        from huggingface_hub.utils import build_hf_headers

        url = self._location or self.url
        headers = build_hf_headers(token=None if urlsplit(url)[:2] == urlsplit(self.url)[:2] else False)
        headers |= {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        reply = get_session().get(url, headers=headers, timeout=storage.SILENCE_S, follow_redirects=True)
        if url != self.url and reply.status_code in (400, 401, 403, 404, 410):
            self._location = None
            return self.cat_file(path, start, end)
        reply.raise_for_status()
        self._location = str(reply.url)
        return reply.content
