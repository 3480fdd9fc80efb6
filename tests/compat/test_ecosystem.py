"""Tools and libraries that were written for torch's layers."""

import copy

import pytest
import torch
from torch.fx.experimental import optimization
from torch.nn.utils import fuse_conv_bn_eval, prune
from torch.optim.swa_utils import AveragedModel, update_bn

import fastreg
from fastreg import nn
from tests.compat.subjects import assert_close, assert_equal, maps, norm, step


@pytest.fixture(autouse=True)
def _on_numba():
    with fastreg.backend("numba"):
        yield


def pair():
    """A fastreg model and its stock copy."""
    model = nn.Sequential(nn.Conv2d(3, 3, 1), norm(), nn.ReLU(), nn.Conv2d(3, 3, 1), norm()).double()
    return model, fastreg.revert(copy.deepcopy(model))


def test_update_bn():
    batches = [maps().detach() for _ in range(3)]
    models = [AveragedModel(model) for model in pair()]
    for model in models:
        update_bn(batches, model)
    assert models[0].module[1].num_batches_tracked == 3
    assert_close(*(model.state_dict() for model in models))


def _by_hand(model):
    return torch.nn.Sequential(fuse_conv_bn_eval(*model[:2]), model[2], fuse_conv_bn_eval(*model[3:]))


def _by_ao(model):
    return torch.ao.quantization.fuse_modules(fastreg.convert(fastreg.revert(model)), [["0", "1", "2"], ["3", "4"]])


@pytest.mark.parametrize("fold", [_by_hand, _by_ao, optimization.fuse])
def test_folding_into_a_convolution(fold):
    (model, stock), x = pair(), maps()
    folded = fold(model.eval())
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in folded.modules())
    assert_close(folded(x), stock.eval()(x))


def test_checkpoints_load_in_both_directions(tmp_path):
    for source, target in (pair(), pair()[::-1]):
        source(maps())
        torch.save(source.state_dict(), tmp_path / "weights")
        loaded = torch.load(tmp_path / "weights", weights_only=True)
        assert loaded._metadata == target.state_dict()._metadata
        target.load_state_dict(loaded)
        assert_equal(target.state_dict(), source.state_dict())


def test_torchs_sync_conversion_loses_no_activation():
    (model, stock), x = pair(), maps()
    converted = torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(converted[1]) is torch.nn.SyncBatchNorm
    assert_close(step(converted, x), step(stock, x))


def test_our_sync_conversion_in_one_process():
    (model, stock), x = pair(), maps()
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(converted[1]) is nn.SyncBatchNorm
    assert fastreg.explain(converted, x).entries[0].fused
    assert_close(step(converted, x), step(stock, x))
    assert_close(converted.state_dict(), stock.state_dict())


def test_parametrized_and_pruned_norms():
    models, x = pair(), maps()
    for model in models:
        nn.utils.parametrize.register_parametrization(model[1], "weight", nn.Softplus())
        prune.l1_unstructured(model[4], "weight", 1)
    assert_close(*(step(model, x) for model in models))


def test_freezing_and_initialising_a_stock_torchvision_model():
    model = pytest.importorskip("torchvision.models").shufflenet_v2_x0_5()
    for name in ("BatchNorm2d", "Sequential"):
        found = [layer for layer in model.modules() if isinstance(layer, getattr(nn, name))]
        assert found and found == [layer for layer in model.modules() if type(layer) is getattr(torch.nn, name)]


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_trainer(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, x):
            return (self.model(x) - x).square().mean()

        def validation_step(self, x):
            self.log("loss", self.training_step(x))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    loader, outcomes = torch.utils.data.DataLoader(maps(shape=(6, 3, 4, 4)).detach(), 2), []
    for model in pair():
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", default_root_dir=tmp_path, **quiet)
        trainer.fit(Task(model), loader, loader)
        saved = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=False)["state_dict"]
        outcomes.append((saved, trainer.callback_metrics["loss"]))
    assert saved["model.1.num_batches_tracked"] == 6
    assert_close(*outcomes)


def test_a_transformers_model(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    stock = transformers.BertModel(transformers.BertConfig(**sizes, intermediate_size=8)).double()
    model, tokens = fastreg.convert(copy.deepcopy(stock)), torch.randint(20, (2, 5))

    def gradients():
        torch.manual_seed(1)
        model.zero_grad()
        model(tokens).pooler_output.sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    assert model.embeddings.dropout.forward.__func__ is nn.Dropout.forward
    expected = gradients()
    model.gradient_checkpointing_enable()
    assert_close(gradients(), expected)
    assert not torch.equal(model(tokens)[0], model(tokens)[0])
    model.save_pretrained(tmp_path)
    for each in (model, transformers.BertModel.from_pretrained(tmp_path, dtype=torch.float64)):
        assert_close(each.eval()(tokens)[0], stock.eval()(tokens)[0])
