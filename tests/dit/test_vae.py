import pytest
import torch

from dit.errors import WeightsError
from dit.kernels.winograd import WinogradConv
from dit.models.vae import VAE
from tests.support import relative_error


def test_only_the_images_that_overflow_fp16_are_decoded_again_in_float32(tiny_vae):
    exact, half = (VAE(str(tiny_vae), 0.18215, torch.device("cpu")) for _ in range(2))
    half.dtype = torch.float16  # as on a GPU
    half.decoder.half()
    latents = torch.randn(2, 4, 4, 4) * torch.tensor([1, 1e5]).view(2, 1, 1, 1)
    decoded = half.decode(latents).result()
    assert torch.equal(decoded[1], exact.decode(latents[1:]).result()[0])
    assert 0 < (decoded[0].int() - exact.decode(latents[:1]).result()[0]).abs().max() <= 3
    with pytest.raises(WeightsError, match="not finite"):
        half.decode(latents * float("nan")).result()


def test_a_float32_vae_forbids_tf32_in_its_convolutions(tiny_vae):
    vae, allowed = VAE(str(tiny_vae), 1.0, torch.device("cpu")), []
    for half in (vae.encoder, vae.decoder):
        half.register_forward_pre_hook(lambda *_: allowed.append(torch.backends.cudnn.allow_tf32))
    vae.decode(vae.encode(torch.zeros(1, 16, 16, 3, dtype=torch.uint8)).result()[:, 0])
    assert (allowed, torch.backends.cudnn.allow_tf32) == ([False, False], True)


@pytest.mark.parametrize("shape", [(3, 64, 64), (2, 4, 12), (1, 6, 8)])
@torch.no_grad()
def test_winograds_convolution_is_the_direct_one_to_float32s_rounding(shape):
    conv, x = torch.nn.Conv2d(5, 7, 3, padding=1), torch.randn(shape[0], 5, *shape[1:])
    assert relative_error(WinogradConv(conv)(x), conv(x)) < 1e-5
