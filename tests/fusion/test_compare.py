import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastreg
from fastreg.fusion import layers
from tests.fusion.support import maps, scramble
from tests.fusion.test_reports import Block


@pytest.mark.parametrize("seconds", [-1, torch.inf, torch.nan])
def test_compare_refuses_a_duration_that_it_cannot_keep(seconds):
    with pytest.raises(ValueError, match="seconds has to be"):
        fastreg.compare(nn.ReLU(), maps(), seconds=seconds)


@pytest.mark.parametrize("compile", [False, True])
def test_compare_reports_agreement_time_and_memory(compile, launched):
    result = fastreg.compare(Block(), maps(), compiled=compile, seconds=0, scale=2)
    assert set(result.difference) == {"outputs", "gradients", "buffers"}
    assert max(result.difference.values()) < 1e-12
    assert result.saved_bytes["fastreg"] < result.saved_bytes["torch"]
    assert result.speedup == result.seconds["torch"] / result.seconds["fastreg"]
    assert set(launched) == {"relu dropout pool", "norm add relu" if compile else "norm"}
    assert "relative difference: outputs" in str(result)
    assert str(result).startswith("Forward and backward, in training mode")
    assert ("not compiled" in str(result)) != compile and result.calls == {"numba": 2}
    assert result.agrees and str(result).endswith("The results agree, within the rounding of float64.")


def test_compare_shows_a_disagreement(monkeypatch):
    real = layers._run_chain
    monkeypatch.setattr(layers, "_run_chain", lambda *args: 1.5 * real(*args))
    with torch.no_grad():
        result = fastreg.compare(Block().stem, maps(), seconds=0)
    assert result.difference == {"outputs": pytest.approx(0.5)}
    assert "saved for backward, MB        0.00      0.00\n" in str(result)
    assert not result.agrees and "Forward only" in str(result) and result.verdict.startswith("The outputs DISAGREE")


def test_compare_allows_for_a_model_that_magnifies_rounding():
    class Chaotic(nn.Module):
        def forward(self, x):
            return (1e12 * x).sin()

    model = nn.Sequential(scramble(nn.BatchNorm2d(3)), Chaotic())
    before = copy.deepcopy(model.state_dict())
    result = fastreg.compare(model, maps(), seconds=0)
    assert result.difference["outputs"] > 1e-6 and result.agrees and "as closely as this model allows" in result.verdict
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_compare_holds_a_masked_norm_against_torchs_arithmetic(launched):
    result = fastreg.compare(fastreg.nn.BatchNorm2d(3), maps(), maps()[:, 0] > 0, seconds=0)
    assert 0 < result.difference["outputs"] < 1e-12 and result.agrees and set(launched) == {"norm"}


@pytest.mark.parametrize("samples", [1, 2])
def test_compare_lends_its_masks_behind_a_channels_last_instance_norm(samples, matched):
    x = maps((samples, 3, 6, 6)).contiguous(memory_format=torch.channels_last).requires_grad_()
    result = fastreg.compare(nn.Sequential(nn.InstanceNorm2d(3), nn.Dropout()), x, seconds=0)
    assert max(result.difference.values()) < 1e-12 and set(matched) == {"norm dropout"}


def test_compare_gives_no_verdict_on_nan():
    result = fastreg.compare(nn.Tanh().eval(), maps() * torch.nan, seconds=0)
    assert not result.agrees and "NaN or infinity is in the outputs" in result.verdict
    assert "in eval mode" in str(result) and result.calls == {}


def test_compare_lends_its_masks_to_checkpointed_layers_too():
    class Checkpointed(nn.Conv2d):
        def forward(self, x):
            return checkpoint(lambda x: F.dropout(F.conv2d(x, self.weight)), x, use_reentrant=False)

    result = fastreg.compare(Checkpointed(3, 3, 1), maps(), compiled=True, seconds=0)
    assert result.difference["gradients"] < 1e-12
