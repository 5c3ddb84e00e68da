"""Settings as people type them, and properties of the index and the manifest."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from infra.errors import UserError
from pipeline.folders.manifests import MANIFEST, FileRecord, Manifest
from pipeline.folders.output import Output
from pipeline.settings.base import merge
from pipeline.settings.recipe import resolve
from pipeline.settings.site import Site
from pipeline.shards.format import Example
from pipeline.shards.pieces import Pieces
from pipeline.shards.reader import ShardReader

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)
LAYERS = st.dictionaries(st.sampled_from("ab"), st.dictionaries(st.sampled_from("xyz"), st.integers()))


def recipe_of(content):
    Path("recipe.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return resolve(Site(), "recipe.yaml", {})


@given(
    st.integers(1, 10**9),
    st.sampled_from(["{}", "{:_}", "{:010}", "{:+}", "{}.0", "{}e0", "'{}'"]),
    st.floats(1e-9, 10),
    st.sampled_from(["{}", "{:.0e}", "{:.3E}", "{:.12f}"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", " \n", "  # é\r\n"]),
)
def test_numbers_mean_what_they_look_like_however_the_file_was_saved(steps, as_whole, rate, as_real, encoding, end):
    lines = ["train:", f"  steps: {as_whole.format(steps)}", f"  learning_rate: {as_real.format(rate)}", ""]
    train = recipe_of(end.join(lines).encode(encoding)).train
    assert (train.steps, train.learning_rate) == (steps, float(as_real.format(rate)))


SCRAPS = "train|steps|base|:|: | |\n|  |- |[|]|{|}|&a |*a|<<|1|~|?|2020-13-45|!!int |_".split("|")  # noqa: SIM905


@given(st.lists(st.sampled_from(SCRAPS)).map("".join))
def test_any_text_gives_a_recipe_or_a_sentence(text):
    try:
        assert recipe_of(text).train.steps > 0
    except UserError as error:
        assert "recipe" in str(error)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: {depth: 2}\n\ntrain:\n  seed: 1\n  stesp: 3\n", "line 5: there is no setting `train.stesp`"),
        ("sample:\n  steps: 2\ntrain:\n  steps: many\n", "line 4: `train.steps` is 'many'"),
        ("train:\n  seed: 1\n  steps: 2\n  seed: 2\n", "line 4: `seed` is set twice"),
        ("train: &a {seed: *a}", "aliases written out"),
        (
            "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40)),
            "aliases written out",
        ),
        ("train: " + "[" * 5000, "nested too deeply"),
        ("#" * 2**21, "over 1 MiB"),
        ("trian:\n", "line 1: there is no setting `trian`"),
        ("train.steps: 5", "must be written in its section"),
        ("source: ~nobody9/x", "no such user"),
        ("train: {seed: 1}\n---\n", "line 2: a second document"),
        ("train: {seed: 2020-13-45}", "train.seed"),
    ],
    ids=range(12),
)
def test_mistakes_and_excesses_are_refused_with_their_line(text, message):
    with pytest.raises(UserError, match=message):
        recipe_of(text)


def test_a_sweeps_trial_names_the_line_of_its_unknown_key(dit):
    Path("sweep.yaml").write_text("base: quickstart\ntrials:\n  - {train.seed: 1}\n  - {train.sede: 2}\n")
    assert "line 4: there is no setting `train.sede`" in dit.refuses("sweep", "sweep.yaml", dry_run=True)


@given(st.lists(LAYERS, max_size=4))
def test_the_last_layer_that_names_a_setting_decides_it(layers):
    expected = {(section, name): x for layer in layers for section, own in layer.items() for name, x in own.items()}
    assert {(section, name): x for section, own in merge(*layers).items() for name, x in own.items()} == expected


@given(
    st.dictionaries(st.text(), JSON, max_size=4),
    st.lists(st.builds(FileRecord, size=st.integers(0)), max_size=3),
    st.data(),
)
def test_a_manifest_comes_back_as_written_and_any_cut_is_noticed(settings, files, data):
    (manifest := Manifest(kind="run", settings=settings, files=files)).write(Path())
    assert Manifest.from_file(Path(MANIFEST), "run") == manifest
    content = Path(MANIFEST).read_bytes().strip()
    Path(MANIFEST).write_bytes(content[: data.draw(st.integers(0, len(content) - 1))])
    with pytest.raises(UserError, match="damaged"):
        Manifest.from_file(Path(MANIFEST), "run")


@given(
    st.lists(st.tuples(st.binary(min_size=1, max_size=1100), st.integers(0, 999)), min_size=1, max_size=7),
    st.integers(1, 4),
)
def test_the_index_finds_every_example_at_any_shard_size(examples, shard_size):
    folder = Path(tempfile.mkdtemp(dir="."))
    pieces = Pieces(Output(folder, "latents", {}), len(examples), shard_size)
    guard = pieces.output.join()
    for piece in range(len(pieces)):
        pieces.write(piece, [Example(str(i), examples[i][1], examples[i][0]) for i in pieces.indices(piece)], guard)
    reader = ShardReader(folder, pieces.assemble())
    assert list(zip(reader.payloads(np.arange(len(examples))), reader.labels, strict=True)) == examples
