"""The text of any source of training data, to train a tokenizer on."""

import logging
from collections.abc import Iterator
from contextlib import suppress

from megatrain.config.data import DataConfig
from megatrain.data.batch import BadRecord, Record
from megatrain.data.chat.records import read_conversation
from megatrain.data.records.preparation import Prepared, Preparer
from megatrain.data.records.shaping import find_key, missing_field
from megatrain.data.sources.source import name_unread_files, open_sources, require_records
from megatrain.errors import UserError

logger = logging.getLogger(__name__)


def read_texts(data: DataConfig) -> Iterator[str]:
    """One pass over `data.train`, whatever the sources' weights, without the held-out records.

    This reads the sources directly, since a record loader would hold a text file whole.
    """
    bad_rows, sources = 0, open_sources(data, packed=True)
    require_records(sources)
    name_unread_files(sources)
    for source in sources:
        prepare = Preparer(source, data, encoder=None)
        for item in source.items():
            try:
                yield from _texts_of(prepare([item])[0])
            except BadRecord as error:
                bad_rows += 1
                fault = f"{item.part.locate(item, exact=True)}: {str(error).rstrip('.')}."
                if bad_rows > data.max_bad_rows:
                    raise UserError(f"{fault} Correct it, or raise max_bad_rows to skip such rows.") from None
                logger.warning("Skipped %s", fault)


def _texts_of(outcome: Prepared) -> list[str]:
    if outcome.fault is not None:
        raise BadRecord(outcome.fault)
    record: Record | None = outcome.value
    if record is None:
        return []
    if (key := find_key(record, "text")) is not None and isinstance(record[key], str):
        return [record[key]]
    with suppress(BadRecord):
        messages = read_conversation(record).messages
        return [m[part] for m in messages for part in ("reasoning_content", "content") if part in m]
    if key is not None:
        raise BadRecord("the field 'text' is not a string")
    raise missing_field(record, "text", "Name the field that holds the text with --text or data.fields.")
