"""Faults planted in the kernels, the graphs and the compiler of a CPU that imitates a GPU."""

import itertools
import os
import re
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from dit.kernels.gpu import activation, group_norm, vocabulary
from dit.models import vae
from infra.devices import Hardware
from infra.errors import FastPathFailed, Fault, likeliest_cause
from pipeline.self_check import training
from pipeline.self_check.comparison import Reference
from tests import imitation
from tests.support import assert_same_state, losses, read_json, read_shards

SMALL = {"steps": 3, "global_batch": 2, "model.depth": 1, "model.dropout": 0}
UNCHECKED = {"no_self_check": True, "no_compile": True}


def compiled_as(patch, change):
    """Real compiling takes a minute, and has a test of its own."""
    patch.setattr(torch, "compile", lambda function=None, **_: change(function) if function else change)


def idle_compiler(patch):
    compiled_as(patch, lambda function: function)


@pytest.fixture(autouse=True)
def _gpu(plant):
    plant(imitation.gpu)


@pytest.fixture
def train(dit, plant, recipe, latents):
    plant(idle_compiler)
    return lambda out, status=0, **flags: dit.exits(status, "train", recipe, data=latents, out=out, **SMALL | flags).err


def path_of(folder):
    settings = read_json(f"{folder}/manifest.json")["settings"]
    own = settings.get("train", settings)
    return [name for name in ("kernels", "cuda_graphs", "compile") if own.get(name)], settings["stepped_down"]


def verdicts():
    return list(Path("cache/dit-suite/compiled").glob("*.json"))


def kernels_take_half_the_time(patch):
    seconds = itertools.cycle([1.0, 2.0])
    patch.setattr(training, "fastest", lambda *_: next(seconds))


def kernels_take_twice_the_time(patch):
    seconds = itertools.cycle([2.0, 1.0])
    patch.setattr(training, "fastest", lambda *_: next(seconds))


@pytest.mark.slow
def test_kernels_are_used_if_faster_and_a_requeue_computes_as_the_first_start_did(train, plant):
    plant(kernels_take_half_the_time)
    assert "runs at 2.00 times" in train("run", steps=1)
    plant(kernels_take_twice_the_time)
    log = train("run")
    assert ("Checking" in log, "as checked before" in log) == (False, True)
    assert path_of("run") == (["kernels", "cuda_graphs", "compile"], [])
    train("unchecked", kernels=True, no_self_check=True)
    assert_same_state("run", "unchecked", 3)

    assert "runs at 0.50 times" in train("other shapes", global_batch=1, steps=1)
    assert path_of("other shapes") == (["cuda_graphs", "compile"], [])


def wrong_bias_gradient(patch):
    """A few of the gradient's values are a fifth too large."""
    backward = activation.backward
    patch.setattr(activation, "backward", lambda *given: ((both := backward(*given))[0], 1.2 * both[1]))


def test_a_wrong_gradient_ends_in_a_right_run_that_says_so(train, plant):
    train("right", **UNCHECKED)
    plant(wrong_bias_gradient)
    log, (path, reasons) = train("run"), path_of("run")
    assert float(re.search(r"first step's gradient of blocks.0.mlp.up.bias is (.+?)%", log)[1]) == pytest.approx(
        20, abs=1
    )
    assert "All ranks step down to CUDA graphs and compiling." in log
    assert (path, len(reasons), reasons[0] in log) == (["cuda_graphs", "compile"], 1, True)
    assert_same_state("run", "right", 3)
    assert read_json("run/checkpoints/step-00000003/manifest.json")["settings"]["stepped_down"] == reasons
    assert reasons[0] in train("run", steps=4)
    assert path_of("run") == (path, reasons)


def capture_fails_on_rank_1(patch):
    def capture(*arguments, **options):
        if dist.get_rank() == 1:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        return imitation.graphed_callables(*arguments, **options)

    patch.setattr(torch.cuda, "make_graphed_callables", capture)


def test_a_capture_that_fails_on_one_of_two_ranks_steps_both_down(train, plant):
    train("right", ranks_per_node=2, no_cuda_graphs=True, **UNCHECKED)
    plant(capture_fails_on_rank_1)
    log = train("run", ranks_per_node=2)
    assert "on rank 1, capturing the CUDA graphs failed: CUDA error: operation not permitted" in log
    assert (path_of("run")[0], len(path_of("run")[1])) == (["compile"], 2)
    assert_same_state("run", "right", 3)


def inputs_are_copied_only_once(patch):
    def stale(replay):
        first = []

        def call(weights, h, *others):
            first[:] = first or [h.detach().clone()]
            return replay(weights, h + (first[0] - h).detach(), *others)

        return call

    def capture(*arguments, **options):
        return tuple(map(stale, imitation.graphed_callables(*arguments, **options)))

    patch.setattr(torch.cuda, "make_graphed_callables", capture)


def test_a_stale_buffer_shows_in_the_second_step(train, plant):
    plant(inputs_are_copied_only_once)
    assert "the second step's gradient" in train("run", no_kernels=True)
    assert path_of("run")[0] == ["compile"]


def compiled_update_forgets_the_ema(patch):
    def change(function):
        if function.__name__ != "_update":
            return function
        return lambda *tensors: function(*tensors[:-1], tensors[-1].clone())

    compiled_as(patch, change)


def test_wrong_compiled_code_leaves_the_plain_path(train, plant):
    train("right", no_cuda_graphs=True, **UNCHECKED)
    plant(compiled_update_forgets_the_ema)
    assert "the EMA's update of" in train("run", no_kernels=True)
    assert path_of("run")[0] == []
    assert_same_state("run", "right", 3)


def kernel_ends_its_process(patch):
    patch.setattr(activation, "forward", lambda *_: os.kill(os.getpid(), signal.SIGKILL))


def test_a_kernel_that_ends_its_process_does_not_end_the_job(train, plant):
    plant(kernel_ends_its_process)
    assert "a rank died twice" in train("run")
    assert path_of("run")[0] == ["cuda_graphs", "compile"]


def one_rank_is_lost_once(patch):
    if not Path("lost").exists() and os.environ["SUPERVISOR"] != str(os.getpid()):
        Path("lost").touch()
        os.kill(os.getpid(), signal.SIGKILL)


def test_one_lost_rank_is_not_blamed_on_the_path(train, plant, monkeypatch):
    monkeypatch.setenv("SUPERVISOR", str(os.getpid()))
    plant(one_rank_is_lost_once)
    train("run", no_kernels=True)
    assert (Path("lost").exists(), path_of("run")) == (True, (["cuda_graphs", "compile"], []))


def broken_card(patch):
    def fail(*_):
        raise Fault("the card is broken")

    def fail_as_cuda_does(*_):
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")

    patch.setattr(training, "_plain_gradients", fail if Path("storage").exists() else fail_as_cuda_does)


def test_a_fault_that_no_path_escapes_is_raised_and_leaves_no_verdict(train, plant, capfd):
    plant(broken_card)
    with pytest.raises(RuntimeError, match="ECC"):
        train("run")
    assert "step down" not in capfd.readouterr().err
    Path("storage").touch()
    assert "step down" not in train("run", status=1)
    assert not verdicts()


def second_capture_fails(patch):
    def capture(functions, examples, **options):
        if len({example[1].shape for example in examples}) == 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return imitation.graphed_callables(functions, examples, **options)

    patch.setattr(torch.cuda, "make_graphed_callables", capture)


def test_a_failure_in_mid_run_steps_down_and_goes_on_from_the_last_checkpoint(dit, plant, recipe, latents):
    routing = ("--routing-share=0.5", "--routing-blocks", 0, 1, "--routing-until=6", "--steps=8", "--no-kernels")
    plant(idle_compiler)
    dit.ok("train", recipe, *routing, data=latents, out="right", **UNCHECKED)
    plant(second_capture_fails)
    log = dit.ok("train", recipe, *routing, data=latents, out="run").err
    assert log.index("step down to compiling") < log.index("Resuming from step 5")
    assert_same_state("run", "right", 8)
    assert losses("run") == losses("right")
    assert not verdicts()  # the memory may be free at the next start


def test_a_node_without_a_compiler_trains_without_compiling(train, monkeypatch):
    card = replace(Hardware.here(), missing_for_compile="gcc")
    monkeypatch.setattr(Hardware, "here", lambda: card)
    assert "Compiling needs gcc" in train("run", status=2, compile=True)
    assert "Warning: compiling needs gcc" in train("run")
    assert path_of("run")[0] == ["cuda_graphs"]


def wrong_group_norm(patch):
    right = group_norm.added_norm
    patch.setattr(group_norm, "added_norm", lambda x, bias, *others: right(x, None, *others))


def test_encoding_does_without_a_wrong_kernel(dit, plant, source, tiny_vae):
    flags = {"size": 16, "vae": tiny_vae, "precision": "fp32", "batch": 2}
    dit.ok("encode", source, "right", **flags, **UNCHECKED)
    plant(wrong_group_norm)
    assert "call's latent is" in dit.ok("encode", source, "out", **flags).err
    assert path_of("out")[0] == ["compile"]
    assert read_json("out/manifest.json")["files"] == read_json("right/manifest.json")["files"]


def group_norm_gives_nan(patch):
    right = group_norm.added_norm
    patch.setattr(group_norm, "added_norm", lambda *given: right(*given) * torch.nan)


def test_a_kernel_that_gives_nan_is_not_taken_for_bad_weights(dit, plant, source, tiny_vae):
    plant(group_norm_gives_nan)
    assert "step down" in dit.ok("encode", source, "out", size=16, vae=tiny_vae, precision="fp32", batch=2).err
    assert path_of("out")[0] == ["compile"]


def decoder_reuses_its_output(patch):
    decode, outputs = vae.VAE.decode, []

    def reusing(self, latents):
        outputs.append(decode(self, latents))
        return (
            vae.Pending(lambda: outputs[-1].result())
            if hasattr(self.decoder[1].mid_block.resnets[0], "blocks")
            else outputs[-1]
        )

    patch.setattr(vae.VAE, "decode", reusing)


@pytest.mark.slow
def test_sampling_does_without_a_reused_buffer_and_the_folder_goes_on_saying_so(dit, plant, trained):
    flags = {"count": 1, "steps": 2, "guidance": 2, "precision": "fp32"}
    plant(idle_compiler)
    dit.ok("sample", trained, "right", **flags, **UNCHECKED)
    plant(decoder_reuses_its_output)
    assert "the first call's decoded image" in dit.ok("sample", trained, "out", **flags).err
    assert (read_shards("out")[0]["png"] == read_shards("right")[0]["png"]).all()
    recorded = path_of("out")
    assert "Checking" not in dit.ok("sample", trained, "out", npz=True, **flags).err
    assert (path_of("out"), recorded[0]) == (recorded, ["compile"])


def softmax_ignores_the_temperature(patch):
    right = vocabulary.softmax
    patch.setattr(vocabulary, "softmax", lambda logits, _: right(logits, 1.0))


def test_sampling_text_does_without_a_wrong_kernel(dit, plant, trained_text):
    plant(idle_compiler)
    plant(softmax_ignores_the_temperature)
    log = dit.ok("sample", trained_text["langflow"], "out", count=2, steps=2, temperature=0.5).err
    assert "estimate of the codes" in log
    assert path_of("out")[0] == ["compile"]


@pytest.mark.parametrize("formulation", ["langflow", "plaid"])
@pytest.mark.slow
def test_sound_text_kernels_pass(dit, plant, text_recipe, prose, formulation):
    plant(idle_compiler)
    plant(kernels_take_half_the_time)
    small = {"langdit.formulation": formulation, "langdit.depth": 1, "langdit.length": 4}
    dit.ok("train", text_recipe, data=prose, out="run", steps=1, global_batch=4, micro_batch=2, **small)
    assert path_of("run") == (["kernels", "cuda_graphs", "compile"], [])


@pytest.mark.slow
def test_really_compiled_kernels_and_graphs_pass(dit, recipe, latents):
    dit.ok("train", recipe, data=latents, out="run", kernels=True, **SMALL)
    assert path_of("run") == (["kernels", "cuda_graphs", "compile"], [])


def test_rounding_passes_and_nan_or_a_small_wrong_tensor_does_not():
    exact = {"large": 1000 * torch.randn(4096), "small": torch.randn(64), "scalar": torch.ones(1)}
    reference = Reference(exact, {name: x.bfloat16() for name, x in exact.items()})
    reference.check({name: x.half() for name, x in exact.items()}, "{}")
    for name, wrong in (
        ("small", 2 * exact["small"]),
        ("large", exact["large"] * torch.nan),
        ("scalar", -torch.ones(1)),
    ):
        with pytest.raises(FastPathFailed, match=name):
            reference.check(exact | {name: wrong}, "{}")
    with pytest.raises(Fault, match="plain PyTorch itself"):
        Reference(exact, {name: -x for name, x in exact.items()})


def test_a_lost_peer_is_the_last_cause_to_be_believed():
    peer, own, wrong = (
        dist.DistBackendError("NCCL: remote process exited"),
        ValueError("a bug"),
        FastPathFailed("wrong"),
    )
    assert (likeliest_cause([peer, own]), likeliest_cause([peer, own, wrong])) == (own, wrong)
