"""From records with images to rows: every form, bad images, and the length limit."""

import base64
import io
import json
import shutil
import threading
from contextlib import closing
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import datasets
import fsspec
import numpy as np
import pytest
import torch
from PIL import Image

from megatrain.cli.main import main
from megatrain.data.batch import BadRecord, LoaderPlan
from megatrain.data.images.decoding import decode
from megatrain.data.images.fetching import Fetcher
from megatrain.errors import UserError
from megatrain.workflows.checking import check_pipeline
from megatrain.workflows.definition import read_pipeline
from tests.images.families import as_served, picture, processor_of, save_family
from tests.runs import config_for, task_for
from tests.workflows.pipelines import write_pipeline

REPLY = {"role": "assistant", "content": "a cat"}
TEXT = {"type": "text", "text": "the dog"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    save_family("qwen3_vl", folder / "model")
    picture(0).save(folder / "a.png")
    picture(1, 16, 32).save(folder / "b.png")
    return folder


def settings(folder, records, changes=None):
    if isinstance(records, list):
        (folder / "rows.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    path = "rows.jsonl" if isinstance(records, list) else records
    own = {"model.path": str(folder / "model"), "data.train": str(folder / path), "data.shuffle": False}
    return own | (changes or {})


def first_batch(folder, records, changes=None, stage="sft"):
    config = config_for(stage, settings(folder, records, changes))
    task = task_for(stage, config)
    plan = LoaderPlan(0, lambda _: 99, epochs=1, digest=task.digest_row)
    with closing(task.open_data_loader(config.data, plan)) as loader:
        return next(loader)


def chat(content, **fields):
    return {"messages": [{"role": "user", "content": content}, REPLY], **fields}


def assert_as_served(rows, folder):
    expected = as_served(
        processor_of("qwen3_vl"), folder, "<image><image>the dog", ["a.png", "b.png"], "a cat"
    )
    for index, row in enumerate(rows):
        assert row.input_ids.tolist() == expected["input_ids"][0].tolist(), index
        assert torch.equal(
            torch.cat([each.inputs["pixel_values"] for each in row.images]), expected["pixel_values"]
        )


def test_every_form_of_record_gives_the_processors_own_tokens_and_pixels(folder):
    both, inline = ["a.png", "b.png"], base64.b64encode((folder / "b.png").read_bytes()).decode()
    fsspec.filesystem("memory").pipe("/pictures/a.png", (folder / "a.png").read_bytes())
    turns = [{"from": "human", "value": "<image><image>the dog"}, {"from": "gpt", "value": "a cat"}]
    openai = [
        {"type": "image_url", "image_url": {"url": url}}
        for url in ("a.png", f"data:image/png;base64,{inline}")
    ]
    records = [
        chat("<image><image>the dog", images=both),
        chat("the dog", images=["memory://pictures/a.png", str(folder / "b.png")]),
        chat([{"type": "image", "text": None}, {"type": "image"}, TEXT], images=both),
        chat([*openai, TEXT]),
        chat([{"type": "image", "path": "a.png"}, {"type": "image", "base64": inline}, TEXT], images=[]),
        {"messages": json.dumps(chat([*openai, TEXT])["messages"])},
        {"conversations": turns, "image": both},
        {"prompt": "the dog", "completion": "a cat", "images": json.dumps(both)},
        {"instruction": "<image><image>the dog", "output": "a cat", "images": both},
    ]
    batch = first_batch(folder, records)
    assert len(batch.rows) == 9 and len(set(batch.digests)) == 1 and batch.counts["images"] == 18
    assert not [key for key in batch.counts if "unused" in key]
    assert_as_served(batch.rows, folder)


def test_image_columns_of_parquet_and_of_a_saved_dataset(folder):
    images = [Image.open(folder / name).copy() for name in ("a.png", "b.png")]
    table = datasets.Dataset.from_list([chat("the dog", images=images)])
    table.to_parquet(folder / "rows.parquet")
    table.save_to_disk(folder / "saved")
    (one,), (other,) = (first_batch(folder, path).rows for path in ("rows.parquet", "saved"))
    assert_as_served([one, other], folder)


def test_a_pair_has_its_prompts_images_once_however_often_it_repeats_the_prompt(folder):
    both, other = ["a.png", "b.png"], {"role": "assistant", "content": "a river"}

    def whole(content):
        question = {"role": "user", "content": content}
        return {"chosen": [question, REPLY], "rejected": [question, other], "images": both}

    records = [whole("<image><image>the dog"), whole("the dog") | {"prompt": "the dog"}]
    records += [whole("<image><image>the dog") | {"prompt": "<image><image>the dog"}]
    records += [{"prompt": "the dog", "chosen": "a cat", "rejected": "a river", "images": both}]
    batch = first_batch(folder, records, stage="dpo")
    assert len(batch.rows) == 4 and len(set(batch.digests)) == 1
    assert [image.tokens for image in batch.rows[0].images] == [6, 8]
    later = [REPLY, {"role": "user", "content": "<image>"}, REPLY]
    unshared = {"prompt": "the dog", "chosen": later, "rejected": [other, *later[1:]], "images": both[:1]}
    with pytest.raises(UserError, match="images must all be in the prompt"):
        first_batch(folder, [unshared], stage="dpo")


def test_bad_images_are_bad_rows_with_their_place(folder):
    (folder / "cut.png").write_bytes((folder / "a.png").read_bytes()[:200])
    (folder / "text.png").write_text("not a picture")
    picture(0, 64, 64).save(folder / "large.png")
    cases = {
        "there is no such file": chat("<image>", images=["missing.png"]),
        "cut.png can't be read": chat("<image>", images=["cut.png"]),
        "text.png is damaged": chat("<image>", images=["text.png"]),
        "64 × 64 pixels, over images.max_pixels": chat("<image>", image="large.png"),
        "it has 1 in `images`, but places for 2": chat("<image><image>", images=["a.png"]),
        "but places for 1": chat([{"type": "image"}, TEXT]),
        "a path, a URL or bytes, not int": chat("<image>", images=[3]),
        "a reply has an image": {
            "prompt": "a",
            "completion": [REPLY | {"content": [{"type": "image", "url": "a"}]}],
        },
        "it has `videos`": chat("<image>", images=["a.png"], videos=["a.mp4"]),
    }
    limits = {"data.max_bad_rows": 99, "images.max_pixels": 4000}
    batch = first_batch(folder, [*cases.values(), chat("<image> and <|image_pad|> are text here")], limits)
    assert len(batch.rows) == 1 and not batch.rows[0].images
    for line, (cause, bad) in enumerate(zip(cases, batch.bad_rows, strict=True), 1):
        assert bad.origin.endswith(f"rows.jsonl:{line}") and cause in bad.cause


def test_an_image_on_a_web_server(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        records = [chat("the dog", images=[f"{address}/a.png", f"{address}/{n}.png"]) for n in "bz"]
        batch = first_batch(folder, records, {"data.max_bad_rows": 1, "images.allow_from": ["127.0.0.1"]})
        server.shutdown()
    assert_as_served(batch.rows, folder)
    assert len(batch.rows) == 1 and "z.png can't be read" in batch.bad_rows[0].cause


def test_a_remote_source_reads_the_images_beside_it_and_no_local_file(folder):
    memory, names = fsspec.filesystem("memory"), ["a.png", str(folder / "a.png"), f"file://{folder}/a.png"]
    memory.pipe("/remote/a.png", (folder / "a.png").read_bytes())
    memory.pipe("/remote/rows.jsonl", "\n".join(json.dumps(chat("a", images=[n])) for n in names).encode())
    remote = {"data.train": "memory://remote/rows.jsonl", "data.max_bad_rows": 2}
    batch = first_batch(folder, [], remote)
    assert len(batch.rows) == 1
    assert ["reads no local file" in bad.cause for bad in batch.bad_rows] == [True, True]
    assert len(first_batch(folder, [], remote | {"images.allow_from": [str(folder)]}).rows) == 3


def test_a_thin_image_gives_the_processors_own_pixels_or_is_refused_before_it_is_enlarged(tmp_path):
    save_family("llava", tmp_path / "model")
    for name, size in {"wide": (2, 301), "tall": (300, 1), "line": (1, 200_000)}.items():
        picture(0, *size).save(tmp_path / f"{name}.png")
    records = [chat("a", images=[f"{name}.png"]) for name in ("wide", "tall", "line")]
    *rows, _ = first_batch(tmp_path, records).rows
    for row, name in zip(rows, ("wide", "tall"), strict=True):
        own = processor_of("llava").image_processor(Image.open(tmp_path / f"{name}.png"), return_tensors="pt")
        assert torch.equal(row.images[0].inputs["pixel_values"], own["pixel_values"])
    with pytest.raises(UserError, match="rows.jsonl:3: .*so thin .*images.max_pixels"):
        first_batch(
            tmp_path, records, {"images.processor": {"do_center_crop": False}, "images.max_pixels": 10**6}
        )


def test_pixels_are_upright_and_as_a_viewer_shows_them():
    def decoded(image, **options):
        image.save(file := io.BytesIO(), "PNG", **options)
        return np.asarray(decode(file.getvalue(), "", 10**6, Fetcher()))

    exif = Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(decoded(picture(0), exif=exif), np.rot90(picture(0), -1))
    assert (decoded(Image.new("RGBA", (2, 2), (0, 0, 0, 0))) == 255).all()
    assert (decoded(Image.fromarray(np.full((2, 2), 2**15, np.uint16))) == 128).all()


def test_deep_pixels_are_scaled_or_refused_and_never_clipped():
    assert (np.asarray(decode(b"P5 1 1 65535 \x80\x00", "", 1, Fetcher())) == 128).all()
    Image.new("F", (1, 1), 0.5).save(file := io.BytesIO(), "TIFF")
    with pytest.raises(BadRecord, match="32-bit pixels"):
        decode(file.getvalue(), "", 1, Fetcher())


def test_an_image_column_needs_no_known_ending_where_the_text_has_a_place_for_it(folder):
    shutil.copy(folder / "a.png", folder / "0001")
    batch = first_batch(folder, [chat("<image>a", image="0001"), chat("a", image="ubuntu:24.04")])
    assert [len(row.images) for row in batch.rows] == [1, 0]


def test_a_pipeline_checks_a_later_stage_with_the_earlier_ones_processor(folder, tmp_path):
    pair = {"prompt": "<image>", "chosen": "a", "rejected": "b", "images": [str(folder / "a.png")]}
    (tmp_path / "pairs.jsonl").write_text(json.dumps(pair))
    later = {"data.train": str(tmp_path / "pairs.jsonl"), "images.max_pixels": 9}
    entries = {"sft": settings(folder, [chat("<image>", images=["a.png"])]), "dpo": later}
    with pytest.raises(UserError, match="stage dpo: .*over images.max_pixels"):
        check_pipeline(read_pipeline(write_pipeline(tmp_path, entries)), entries)


def test_a_limit_inside_an_image_cuts_before_it_or_leaves_the_row_out(folder):
    record = {"messages": 2 * chat("<image>the dog")["messages"], "images": ["a.png", "b.png"]}
    (whole,) = first_batch(folder, [record], {"chat.train_on": "all"}).rows
    places = np.flatnonzero(whole.input_ids == whole.images[0].token_id)
    assert len(places) == 14 and not whole.loss_mask[places].any() and whole.loss_mask[places[-1] + 1]
    for limit, kept, images in [(places[-1], places[6], 1), (places[-1] + 1, places[-1] + 1, 2)]:
        (row,) = first_batch(folder, [record], {"data.seq_len": int(limit)}).rows
        assert (len(row.input_ids), len(row.images)) == (kept, images)
    batch = first_batch(folder, [record], {"data.seq_len": int(places[3])})
    assert not batch.rows and batch.counts["no_target"] == batch.counts["truncated"] == 1


def test_processor_settings_take_effect_and_are_saved_and_other_pixels_give_another_hash(folder):
    picture(5).save(folder / "c.png")
    records = [chat("<image>", images=[name]) for name in ("a.png", "c.png")]
    smaller = {"images.processor": {"size": {"shortest_edge": 64, "longest_edge": 128}}}
    batch = first_batch(folder, records, smaller)
    assert batch.rows[0].images[0].tokens == 1 and len(set(batch.digests)) == 2
    files = task_for("sft", config_for("sft", settings(folder, records, smaller))).start.processor_files
    assert json.loads(files["processor_config.json"])["image_processor"]["size"]["longest_edge"] == 128
    with pytest.raises(UserError, match="images.processor: it has no sise"):
        first_batch(folder, records, {"images.processor": {"sise": 3}})


def test_data_show_marks_image_tokens_also_under_a_template_without_images(folder, capsys):
    own = settings(folder, [chat("<image>the dog", images=["a.png"])], {"chat.template": "chatml"})
    main(["data", "show", "sft", *(f"--{key}={value}" for key, value in own.items())])
    assert "<|vision_start|>[6 image tokens]<|vision_end|>the dog" in capsys.readouterr().out
