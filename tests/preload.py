"""What the fork server imports."""

import gc
import os

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import prometheus_client
import torch.utils.tensorboard
from diffusers import AutoencoderKL
from transformers import AutoModelForCausalLM, AutoTokenizer, Dinov2Model

import pipeline.stages.chains
import tests.support

gc.freeze()  # or each of the engine's collections would walk all of this, and copy its pages
