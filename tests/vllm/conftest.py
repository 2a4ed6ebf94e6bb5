"""These tests need a process of their own, as vLLM changes PyTorch's settings when it is imported.

`make test-vllm` runs them. They use the CPU and the emulator, whether or not there is a GPU.
"""

import atexit
import os
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest

SCRATCH = Path(tempfile.mkdtemp())
atexit.register(shutil.rmtree, SCRATCH)

os.environ |= {
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",  # for the kernels of vLLM's model runner
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CACHE_ROOT": str(SCRATCH),
    "VLLM_CONFIG_ROOT": str(SCRATCH),
    "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",  # or an import compiles an extension
}


def platform_plugin():
    return "tests.vllm.cpu_platform.EmulatedPlatform"


def _install_plugins():
    """attntune's is taken from pyproject.toml, since the installed metadata may be older."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    ours = project["entry-points"]["vllm.general_plugins"]["attntune"]
    folder = SCRATCH / "plugins-0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: plugins\nVersion: 0\n")
    (folder / "entry_points.txt").write_text(
        f"[vllm.general_plugins]\nattntune = {ours}\n"
        "[vllm.platform_plugins]\nemulated = tests.vllm.conftest:platform_plugin\n"
    )
    sys.path.append(str(SCRATCH))


_install_plugins()


@pytest.fixture(scope="session")
def gemma():
    """A tiny Gemma 2 in Transformers, and its folder. It has a window, a softcap and a scale."""
    import torch
    import transformers
    from vllm import ModelRegistry
    from vllm.model_executor.models.gemma2 import Gemma2ForCausalLM

    # Or vLLM starts another process to inspect the class, which takes as long as all the tests.
    ModelRegistry.register_model("Gemma2ForCausalLM", Gemma2ForCausalLM)
    config = transformers.Gemma2Config(
        vocab_size=128,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        max_position_embeddings=256,
        sliding_window=24,
        attn_logit_softcapping=3.0,
        query_pre_attn_scalar=32,
        initializer_range=0.15,
        tie_word_embeddings=True,
        attn_implementation="eager",
    )
    torch.manual_seed(0)
    model = transformers.Gemma2ForCausalLM(config).bfloat16().eval()
    model.save_pretrained(SCRATCH / "gemma")
    return model.float(), str(SCRATCH / "gemma")


@pytest.fixture(autouse=True)
def _kernels_load_when_called(request, monkeypatch, untuned):
    """Each costs a compile, so only a test that is marked `loads_variant` loads them all."""
    from attntune.integrations.vllm import metadata

    monkeypatch.setattr(metadata, "load_helpers", lambda *_, **__: None)
    if not request.node.get_closest_marker("loads_variant"):
        monkeypatch.setattr(metadata, "load_kernels", lambda *_: None)


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    """Turns recording on. Call it for the cases so far."""
    from attntune.workloads import recording
    from attntune.workloads.study import load_study

    monkeypatch.setenv(recording.RECORD_VARIABLE, str(tmp_path / "steps.toml"))

    def cases():
        recording.active_recorder().save()
        return load_study(tmp_path / "steps.toml").cases

    return cases
