import functools
import hashlib
import http.server
import threading

import numpy as np
import pytest
import scipy.linalg
import torch
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
from torch_fidelity.metric_isc import isc_features_to_metric
from torch_fidelity.metric_prc import calculate_precision_recall_full

from dit.errors import WeightsError
from dit.metrics import dinov2, inception
from dit.metrics.frechet import Gaussian, Moments, frechet_distance
from dit.metrics.inception_score import inception_score
from dit.metrics.precision_recall import precision_recall
from tests.support import picture, relative_error


def fit(features, batch=1000):
    moments = Moments(features.shape[1], torch.device("cpu"))
    for part in features.split(batch):
        moments.add(part)
    return moments.gaussian()


def test_known_gaussians_give_the_closed_form():
    axes = torch.linalg.qr(torch.randn(50, 50).double()).Q
    a, b, shift = (torch.rand(50).double() + 0.1 for _ in range(3))
    first, second = Gaussian(shift, axes * a**2 @ axes.T), Gaussian(0 * shift, axes * b**2 @ axes.T)
    assert frechet_distance(first, second) == pytest.approx((shift**2 + (a - b) ** 2).sum().item(), rel=1e-10)


def test_the_distance_equals_scipys_matrix_root_in_any_batches_and_order():
    x, y = (torch.randn(500, 30) @ torch.randn(30, 30) + 3 for _ in range(2))
    a, b = (np.cov(features.double().numpy(), rowvar=False) for features in (x, y))
    expected = (x.double().mean(0) - y.double().mean(0)).square().sum().item() + np.trace(
        a + b - 2 * scipy.linalg.sqrtm(a @ b)
    )
    assert frechet_distance(fit(x), fit(y)) == pytest.approx(expected, rel=1e-9)
    assert frechet_distance(fit(x.flip(0), 7), fit(y, 64)) == pytest.approx(expected, rel=1e-9)


def test_a_set_against_itself_gives_zero_even_with_fewer_samples_than_features():
    few = fit(torch.rand(10, 300))
    assert frechet_distance(few, few) < 1e-9
    assert frechet_distance(fit(torch.ones(3, 4)), fit(torch.zeros(3, 4))) == 4


def test_inception_score_equals_torch_fidelity_and_its_closed_form():
    logits = 3 * torch.randn(10_000, 40)
    expected = isc_features_to_metric(logits, splits=2, shuffle=False)["inception_score_mean"]
    assert inception_score(logits) == pytest.approx(expected, rel=1e-9)
    assert inception_score(1e4 * torch.eye(8).repeat(5, 1)) == pytest.approx(8)


def test_precision_and_recall_equal_torch_fidelity_and_include_the_boundary():
    generated, real = 0.7 * torch.randn(2500, 12) + 0.5, torch.randn(1100, 12)
    assert precision_recall(generated, real) == pytest.approx(calculate_precision_recall_full(generated, real))
    line = torch.tensor([[0.0], [1], [2], [3]])  # the ball around 3 reaches exactly to 6
    assert precision_recall(torch.tensor([[6.0], [7], [8], [9]]), line) == (0.25, 0.25)


def test_inception_features_equal_torch_fidelity(stand_in):
    pixels = torch.from_numpy(np.stack([picture(seed, (64, 64)) for seed in range(2)]))
    reference = FeatureExtractorInceptionV3("", ["2048", "logits_unbiased"], str(stand_in))
    seen = []
    reference.Mixed_6d.register_forward_hook(lambda module, inputs, output: seen.append(output))
    pooled, logits = reference(pixels.permute(0, 3, 1, 2).contiguous())
    ours = inception.Inception(stand_in).eval()(pixels)
    assert relative_error(ours["pooled"], pooled) < 1e-5
    assert relative_error(ours["logits"], logits) < 1e-5
    # The 1x1 branch comes first in the block's output.
    assert relative_error(ours["spatial"].view(2, 17, 17, 7), seen[0][:, :7].permute(0, 2, 3, 1)) < 1e-5


def test_dinov2_features_equal_transformers_own_preprocessing():
    from transformers import AutoImageProcessor, AutoModel

    name, image = "facebook/dinov2-small", picture(0, (100, 100))
    processor = AutoImageProcessor.from_pretrained(name, backend="pil")
    inputs = processor(image, size={"shortest_edge": 224}, do_center_crop=False, return_tensors="pt")
    ours = dinov2.DINOv2(dinov2.fetch_weights(name)).eval()(torch.tensor(dinov2.resize(np.asarray(image)))[None])
    assert relative_error(ours["pooled"], AutoModel.from_pretrained(name)(**inputs).pooler_output) < 1e-4


def test_inception_weights_are_fetched_by_checksum(tmp_path, monkeypatch):
    (tmp_path / "weights.pth").write_bytes(b"the weights")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(inception, "URL", f"http://127.0.0.1:{server.server_port}/weights.pth")
        with pytest.raises(WeightsError, match="invalid hash"):
            inception.fetch_weights()
        monkeypatch.setattr(inception, "SHA256", hashlib.sha256(b"the weights").hexdigest())
        assert inception.fetch_weights().read_bytes() == b"the weights"
        server.shutdown()
    assert inception.fetch_weights().read_bytes() == b"the weights"
