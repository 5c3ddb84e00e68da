import bz2
import gzip
import io
import json
import lzma
import tarfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from infra.storage.files import remove_tree, write_bytes
from pipeline.shards import tokens as token_shards
from pipeline.shards.format import ShardManifest
from pipeline.shards.tokens import Sequences
from pipeline.text import readers
from tests.support import read_json, read_shards

DOCUMENTS = [
    f"Document {n}: café, 猫 and 🙂.\n\n" + "It went on. " * (n % 7) + "The <|endoftext|> end." for n in range(40)
]
GPT2, END = "openai-community/gpt2", 50256


def jsonl(documents, end="\n"):
    return "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + end for text in documents).encode()


def tar_of(files, mode="w"):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def parquet(documents, column="text"):
    pyarrow.parquet.write_table(pyarrow.table({column: documents}), buffer := io.BytesIO(), row_group_size=6)
    return buffer.getvalue()


def as_files(documents, start=0):
    return {f"{number:03d}.txt": text.encode() for number, text in enumerate(documents, start)}


def openwebtext(documents):
    padded = [f"\n{text}\n".replace("\n\n", "\n\n\n\n") for text in documents]
    return tar_of(
        {f"openwebtext/urlsf_subset00-{at}_data.xz": tar_of(as_files(padded[at : at + 9]), "w:xz") for at in (0, 9, 18)}
    )


WITH_GAPS = [part for text in DOCUMENTS for part in (text, "", " \n", None)]
FORMS = {
    "text files": as_files(DOCUMENTS) | {"README.md": b"About this data", "dataset_info.json": b"{\n}"},
    "notepad": {
        name: b"\xef\xbb\xbf" + (text + b"\n").replace(b"\n", b"\r\n") for name, text in as_files(DOCUMENTS).items()
    },
    "jsonl": {"all.jsonl": jsonl(DOCUMENTS)[:-1]},
    "jsonl from windows": {"ALL.JSONL": b"\xef\xbb\xbf" + jsonl(WITH_GAPS, "\r\n\r\n").replace(b"\\n", b"\\r\\n")},
    "compressed": {
        "a.json.gz": gzip.compress(jsonl(DOCUMENTS[:10])),
        "b.jsonl.bz2": bz2.compress(jsonl(DOCUMENTS[10:20])),
        "c.jsonl.xz": lzma.compress(jsonl(DOCUMENTS[20:39])),
        "d.jsonl.zst": pyarrow.compress(jsonl(DOCUMENTS[39:]), "zstd", asbytes=True),
    },
    "parquet": {
        "plain_text/train-0-of-2-0123456789abcdef.parquet": parquet(WITH_GAPS[:100]),
        "plain_text/train-1-of-2-fedcba9876543210.parquet": parquet(WITH_GAPS[100:]),
    },
    "openwebtext": {
        "urlsf_subset00.tar": openwebtext(DOCUMENTS[:27]),
        "urlsf_subset01.tar": openwebtext(DOCUMENTS[27:]),
    },
}


def write(files, folder="source"):
    for name, content in files.items():
        write_bytes(Path(folder, name), content)
    return folder


def stream(folder, prefix):
    """Through stock webdataset."""
    runs = [run for run in read_shards(folder) if Path(run["__url__"]).name.startswith(prefix)]
    return np.concatenate([run["tokens.npy"] for run in runs])


def expected(documents):
    tokenizer = AutoTokenizer.from_pretrained(GPT2, split_special_tokens=True)
    return [token for ids in tokenizer(documents).input_ids for token in (END, *ids, END)]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_tokenizers_own_tokens_with_the_last_documents_apart(dit, form):
    dit.ok("tokenize", write(FORMS[form]), "out", shard_bytes=500, validation_documents=7)
    training, validation = stream("out", "shard"), stream("out", "validation")
    assert (training.tolist(), validation.tolist()) == (expected(DOCUMENTS[:33]), expected(DOCUMENTS[33:]))
    assert (training.dtype, (training == END).sum()) == (np.uint16, 2 * 33)


def test_ranks_and_restarts_change_no_byte_and_a_changed_request_is_refused(dit):
    source = write(FORMS["jsonl"])
    dit.ok("tokenize", source, "one", shard_bytes=500)
    dit.ok("tokenize", source, "two", shard_bytes=500, ranks_per_node=2)
    Path("two/shard-00001.tar").unlink()
    Path("two/validation-00000.index.npy").unlink()
    dit.ok("tokenize", source, "two", shard_bytes=500, tokenizer="gpt2")
    assert read_json("one/manifest.json") == read_json("two/manifest.json")
    assert stream("one", "validation").tolist() == expected(DOCUMENTS[-2:])
    assert "already complete" in dit.ok("tokenize", source, "one", shard_bytes=500, validation_documents=2).err
    assert "tokenizer is" in dit.refuses("tokenize", source, "one", shard_bytes=500, tokenizer="embedded:prose-bpe")
    write({"all.jsonl": jsonl(DOCUMENTS[1:])})
    assert "the source's files differ" in dit.refuses("tokenize", source, "one", shard_bytes=500)


def test_a_large_vocabulary_and_markers_of_its_own(dit):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(70_000)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", eos_token="</s>").save_pretrained("words")
    dit.ok("tokenize", write({"a.txt": b"w69999 w5\r\n\r\nw65536\n"}), "out", tokenizer="words", documents="line")
    assert stream("out", "shard").tolist() == [70_000, 69_999, 5, 70_001]
    assert stream("out", "validation").tolist() == [70_000, 65_536, 70_001]


def test_names_that_only_look_like_an_unfinished_download_are_read_and_so_is_one_shard_given_alone(dit):
    files = {"01.jsonl": jsonl(["a"]), "03.jsonl": jsonl(["b"]), "best-of-9.jsonl": jsonl(["c"]), "p1-of-9.txt": b"d"}
    dit.ok("tokenize", write(files), "out", validation_documents=1)
    assert stream("out", "shard").tolist() == expected(["a", "b", "c"])
    dit.ok("tokenize", write({"0-of-9.parquet": parquet(["e", "f"])}, "part") + "/0-of-9.parquet", "alone")
    assert stream("alone", "shard").tolist() == expected(["e"])


def test_half_an_emoji_is_not_an_error(dit):
    dit.ok("tokenize", write({"a.jsonl": rb'{"text": "cut \ud83d, whole \ud83d\ude42"}'}), "out")
    assert stream("out", "shard").tolist() == expected(["cut \ufffd, whole 🙂"])


BAD_LINE_23 = jsonl(DOCUMENTS[:21]) + b'\n{"text": "cut\n' + jsonl(DOCUMENTS)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.jsonl": BAD_LINE_23}, "a.jsonl, line 23 is not JSON"),
        ({"a.jsonl.gz": gzip.compress(BAD_LINE_23)}, "a.jsonl.gz, line 23 is not JSON"),
        ({"a.jsonl": b'{"body": "x"}'}, "a.jsonl, line 1 has no `text`, only body. Name it with --column"),
        ({"a.jsonl": b'{"text": 5}'}, "line 1: `text` is not text"),
        ({"a.jsonl": b'["x"]'}, "line 1 is not a JSON object"),
        ({"a.parquet": parquet(["x"], "content")}, "a.parquet has no `text`, only content"),
        ({"a.parquet": parquet([1])}, "`text` is not text"),
        ({"a.parquet": parquet(["x"])[:-9]}, "not a whole Parquet file"),
        ({"a.txt": "é".encode("cp1252")}, "a.txt is not UTF-8"),
        ({"a.txt": "text".encode("utf-16")}, "a.txt is not UTF-8"),
        ({"a.txt": "text".encode("utf-16-le")}, "a.txt is not UTF-8"),
        ({"part-0.parquet": parquet(["x"]), "test-0.parquet": parquet(["y"])}, "Give --split train"),
        ({"a.txt": b"x" * 5001}, "--documents line"),
        ({"a.jsonl.gz": gzip.compress(jsonl(DOCUMENTS))[:-30]}, "cut short"),
        ({"a.jsonl.zst": pyarrow.compress(jsonl(DOCUMENTS), "zstd", asbytes=True)[:-9]}, "cut short"),
        ({"a.jsonl.zst": jsonl(DOCUMENTS)}, "a.jsonl.zst is damaged"),
        ({"a.tar": tar_of(as_files(DOCUMENTS))[:2048]}, "cut short"),
        ({"a.tar": tar_of(as_files(DOCUMENTS))[:2100]}, "cut short"),
        ({"a.tar": tar_of(as_files(DOCUMENTS[:3]))[:2048] + b"not a header" * 100}, "a.tar is damaged"),
        ({"a.tar": tar_of(as_files(DOCUMENTS))[:2048] + bytes(2**21)}, "goes on after its end"),
        ({"a.tar": tar_of({"b.tar": tar_of({"c.tar": tar_of({})})})}, "c.tar is not a .txt file"),
        ({f"data/train-{n}-of-3.parquet": parquet(["x"]) for n in (0, 1)}, "2 files like data/train-0-of-3.parquet"),
        ({"en/c4.0-of-1.json.gz": b"", "de/c4.0-of-2.json.gz": b""}, "like de/c4.0-of-2.json.gz, not 2"),
        ({f"urlsf_subset0{n}.tar": openwebtext(DOCUMENTS) for n in (0, 2)}, "no shard between urlsf_subset00.tar"),
        ({"a.txt": b" \n"}, "is empty"),
        ({"a.png": b""}, "holds no .txt"),
    ],
)
def test_bad_input_is_named(dit, files, message, monkeypatch):
    monkeypatch.setattr(readers, "LONGEST_DOCUMENT_BYTES", 5000)
    assert message in dit.refuses("tokenize", write(files), "out", shard_bytes=500)
    assert not Path("out/manifest.json").exists()


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.integers(1, 12), min_size=3, max_size=20), st.integers(3, 9), st.integers(1, 7))
@pytest.mark.slow
def test_crops_and_wrapped_blocks_equal_their_definitions_across_blocks_and_shards(
    dit, monkeypatch, sizes, length, block
):
    monkeypatch.setattr(token_shards, "BLOCK_TOKENS", block)
    documents = [" ".join(["cat", "dog", "hen"][(size + word) % 3] for word in range(size)) for size in sizes]
    remove_tree(Path("out"))
    dit.ok("tokenize", write({"a.jsonl": jsonl(documents)}), "out", shard_bytes=100, validation_documents=0)
    manifest, joined = ShardManifest.read(Path("out"), "tokens"), stream("out", "shard").tolist()
    crops = Sequences(Path("out"), manifest, length, "crops", validation=False)
    offsets = np.arange(len(joined) - length + 1)
    assert crops.at(offsets).tolist() == [joined[offset : offset + length] for offset in offsets]

    ends_only = [token for ids in AutoTokenizer.from_pretrained(GPT2)(documents).input_ids for token in (*ids, END)]
    pieces = [[END, *ends_only[at : at + length - 2], END] for at in range(0, len(ends_only) - length + 3, length - 2)]
    wrapped = Sequences(Path("out"), manifest, length, "wrapped", validation=False)
    assert len(wrapped) == len(pieces)
    assert not pieces or wrapped.at(wrapped.spread(len(pieces))).tolist() == pieces
