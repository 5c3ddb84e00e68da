"""Documents and their splits are read wherever the usual tools write them."""

import gzip
import json
import random
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from infra.errors import UserError
from pipeline.settings.text import EMBEDDED_PROSE, TokenizeSettings
from pipeline.text import long_documents, tokenizer
from pipeline.text.corpus import Corpus
from tests.support import FIXTURES, read_json

STORIES = [f"There were {n} ducks.\nThey said <|endoftext|> and swam home." for n in range(40)]
TOKENIZER = "embedded:prose-bpe"


def documents(source, **settings):
    corpus = Corpus.open(Path(source), TokenizeSettings(**settings))
    return [text for part in range(len(corpus.parts)) for text in corpus.documents(part)]


def write(*names):
    for name in names:
        (file := Path("source", name)).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({"text": name}) if "json" in name else name)
    return "source"


@pytest.mark.parametrize(
    "between", ["\n<|endoftext|>\n", "\r\n<|endoftext|> \r\n", "<|endoftext|>\n", "\r<|endoftext|>"]
)
def test_end_of_text_markers_part_a_file_however_it_is_cut(between):
    content = ("\ufeff" + between.lstrip() + between.join(STORIES) + between).encode()
    Path("stories.txt").write_bytes(content)
    Path("stories.txt.gz").write_bytes(gzip.compress(content))
    for shard_bytes in (16, 112, 999, 10**6):
        assert documents("stories.txt", shard_bytes=shard_bytes) == STORIES
    assert documents("stories.txt.gz") == STORIES


def test_stories_get_a_validation_set(dit):
    Path("stories.txt").write_text("\n<|endoftext|>\n".join(STORIES))
    dit.ok("tokenize", "stories.txt", "out", tokenizer=TOKENIZER)
    assert [file["documents"] for file in read_json("out/manifest.json")["files"][:2]] == [38, 2]
    assert len(documents("stories.txt", documents="line")) == 80


@pytest.mark.parametrize(
    ("taken", "left"),
    [
        (["train.jsonl"], ["test.jsonl", "validation.jsonl", "DATASET_CARD.md", "about.md", "dataset_info.json"]),
        (["data/train/0.jsonl", "data/train/test_cases.jsonl"], ["data/dev/0.jsonl", "README.md"]),
        (["training_data/train.jsonl"], ["training_data/val.jsonl", "training_data/test.jsonl"]),
        (["training_data_train.jsonl"], ["training_data_test.jsonl"]),
        (["trainset.jsonl"], ["valset.jsonl", "testset.jsonl", "requirements.txt"]),
        (["a.md", "b.md", "training/notes.txt"], []),
        (["train.json"], ["test.json"]),
        (["wiki.train.txt"], ["wiki.valid.txt", "wiki.test.txt", "notes.md"]),
        (["TinyStories-train.txt"], ["TinyStories-valid.txt"]),
        (["a.md", "night-train.txt", "the-test.txt"], []),
        (["validation-0.jsonl", "validation-1.jsonl"], []),
    ],
)
def test_only_the_training_split_is_taken(taken, left):
    assert documents(write(*taken, *left)) == taken


def test_splits_in_rows_in_twins_and_in_archives(dit):
    rows = [{"text": f"{split} {n}", "split": split} for split in ("train", "test") for n in range(2)]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    for file in ("a.jsonl", "a.parquet"):
        assert (documents(file), documents(file, split="test")) == (["train 0", "train 1"], ["test 0", "test 1"])
    assert "which is named as none" in dit.refuses(
        "tokenize", write("corpus.txt", "corpus_test.txt"), "out", tokenizer=TOKENIZER
    )
    dit.ok("tokenize", "source", "out", tokenizer=TOKENIZER, split="all")
    assert "holds several splits" in dit.refuses(
        "tokenize", shutil.make_archive("a", "tar", write("train/a.txt", "test/a.txt")), "other", tokenizer=TOKENIZER
    )


def test_tokens_of_format_1_go_on_as_they_were_read(dit):
    Path("stories.txt").write_text("\n<|endoftext|>\n".join(STORIES))
    shutil.copytree(FIXTURES / "format-1-project/stories", "out")
    before = Path("out/shard-00000.tar").read_bytes()
    Path("out/shard-00000.tar").unlink()
    dit.ok("tokenize", "stories.txt", "out", tokenizer=TOKENIZER)
    assert Path("out/shard-00000.tar").read_bytes() == before


def test_a_file_of_no_split_beside_a_held_out_one_names_the_flag():
    source = write("data.jsonl", "test.jsonl")
    with pytest.raises(UserError, match=r"Give --split train .* or --split all"):
        documents(source)
    assert [documents(source, split=split) for split in ("train", "test")] == [["data.jsonl"], ["test.jsonl"]]
    assert len(documents(source, split="all")) == 2
    with pytest.raises(UserError, match="is named as its validation split"):
        documents(source, split="validation")
    with pytest.raises(UserError, match="has a use for --documents"):
        documents(source, split="all", documents="line")


@pytest.mark.parametrize(
    "form", ["corpus-{split}-{shard:05d}-of-00002.arrow", "{split}/data-{shard:05d}-of-00002.arrow"]
)
def test_the_cache_of_datasets_and_save_to_disk(form):
    write("dataset_dict.json", "train/state.json", "train/cache-9a.arrow")
    for split, shard in (("train", 0), ("train", 1), ("test", 0)):
        table = pa.table({"text": STORIES[20 * shard :][:20]})
        (file := Path("source", form.format(split=split, shard=shard))).parent.mkdir(exist_ok=True)
        with pa.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table, max_chunksize=7)
    assert documents("source") == documents("source", shard_bytes=16) == STORIES


@pytest.mark.parametrize("name", [TOKENIZER, "openai-community/gpt2", "prefixing"])
def test_a_long_document_is_tokenized_in_stretches_to_the_same_tokens(name, monkeypatch):
    from tokenizers import SentencePieceBPETokenizer

    prose = "\n\n".join(documents(EMBEDDED_PROSE))[:30_000]
    if name == "prefixing":
        (trained := SentencePieceBPETokenizer()).train_from_iterator([prose], vocab_size=400, show_progress=False)
        loaded = tokenizer.Tokenizer(name, trained._tokenizer, 0, 0, None)
    else:
        loaded = tokenizer.load_tokenizer(name)
    chinese = "".join(map(chr, random.Random(0).choices(range(0x4E00, 0x4F00), k=5000)))
    texts = [prose, "short", prose.replace(" ", "  \n")[:9000], chinese, prose[:900] + "=" * 3001 + prose[:3000]]
    expected, longest, whole = loaded.encode(texts), [], tokenizer.Tokenizer._encode_whole
    for module in (tokenizer, long_documents):
        monkeypatch.setattr(module, "LONGEST_AT_ONCE", 1000)
    assert loaded.encode(texts) == expected
    monkeypatch.setattr(
        tokenizer.Tokenizer, "_encode_whole", lambda self, each: longest.extend(map(len, each)) or whole(self, each)
    )
    loaded.encode([prose])
    assert max(longest) < 3000
