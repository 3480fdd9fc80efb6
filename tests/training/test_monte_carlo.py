import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fastreg
from fastreg import nn


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():  # which torch's fast paths need
        yield


def modes(model):
    return [layer.training for layer in model.modules()]


def seeded(run):
    torch.manual_seed(1)
    return run()


def assert_samples_as_in_training(model, run):
    """For models in which the mode switches nothing but dropout and noise."""
    model.train()
    trained = seeded(run)
    model.eval()
    plain = run()
    with fastreg.mc_dropout(model):
        torch.testing.assert_close(seeded(run), trained, rtol=0, atol=0)
    assert not any(modes(model)) and torch.equal(run(), plain) and not torch.allclose(plain, trained)


class Functional(torch.nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, self.training)

    def predict(self, x):
        return F.dropout(x, 0.5, self.training)


class Beside(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = torch.nn.Dropout(0.1)

    def forward(self, x):
        return F.dropout(self.dropout(x), 0.5, self.training)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(self, x)


class CausalSelfAttention(Calling):
    pass


def attend(layer, x):
    return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5 if layer.training else 0)


LAYERS = {
    "stock": lambda: torch.nn.Dropout2d(),
    "alpha": lambda: nn.AlphaDropout(),
    "noise": lambda: nn.GaussianNoise(1),
    "gaussian": lambda: nn.GaussianDropout(0.5),
    "path": lambda: nn.DropPath(0.5),
    "block": lambda: nn.DropBlock2d(0.5, 2),
    "functional": Functional,
    "beside a layer": Beside,
    "in a comprehension": lambda: Calling(lambda self, x: sum([F.dropout2d(x, p, self.training) for p in (0.2, 0.5)])),
    "built in": lambda: Calling(lambda self, x: torch.dropout(x, 0.5, self.training)),
    "by keyword": lambda: Calling(lambda self, x: torch.alpha_dropout(x, p=0.5, train=self.training)),
    "our dropout": lambda: Calling(lambda self, x: nn.functional.dropout(x, 0.5, self.training)),
    "our alpha": lambda: Calling(lambda self, x: nn.functional.alpha_dropout(x, 0.5, self.training)),
    "our noise": lambda: Calling(lambda self, x: nn.functional.gaussian_noise(x, 1, self.training)),
    "our gaussian": lambda: Calling(lambda self, x: nn.functional.gaussian_dropout(x, 0.5, self.training)),
    "our path": lambda: Calling(lambda self, x: nn.functional.drop_path(x, 0.5, self.training)),
    "our block": lambda: Calling(lambda self, x: nn.functional.drop_block2d(x, 0.5, 2, self.training)),
    "our rows": lambda: Calling(
        lambda self, x: nn.functional.dropout_add_layer_norm(x, x, None, None, 0.5, self.training)
    ),
    "own attention": lambda: CausalSelfAttention(attend),
    "weights": lambda: fastreg.weight_noise(nn.Linear(8, 8), 0.1),
    "timm path": lambda: pytest.importorskip("timm.layers").DropPath(0.5),
    "timm block": lambda: pytest.importorskip("timm.layers").DropBlock2d(0.2, 3),
    "torchvision path": lambda: pytest.importorskip("torchvision.ops").StochasticDepth(0.5, "row"),
    "torchvision block": lambda: pytest.importorskip("torchvision.ops").DropBlock2d(0.5, 3),
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_of_layer(name):
    model, x = nn.Sequential(LAYERS[name]()), torch.randn(4, 3, 8, 8)
    with fastreg.backend("torch"):
        assert_samples_as_in_training(model, lambda: model(x))


SEQUENCE_MODELS = {
    "encoder": lambda kinds: kinds.TransformerEncoder(kinds.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2),
    "attention": lambda kinds: kinds.MultiheadAttention(8, 2, 0.5, batch_first=True),
    "lstm": lambda kinds: kinds.LSTM(8, 8, 2, dropout=0.5),
    "timm": lambda _: pytest.importorskip("timm.layers").Attention(8, 2, attn_drop=0.5),
}


@pytest.mark.parametrize("kinds", [torch.nn, nn])
@pytest.mark.parametrize("name", SEQUENCE_MODELS)
def test_layers_that_read_their_own_mode(name, kinds):
    model, x = SEQUENCE_MODELS[name](kinds), torch.randn(2, 5, 8)
    assert_samples_as_in_training(model, lambda: model(*[x] * (3 if name == "attention" else 1))[0])


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("bert", {"intermediate_size": 8}),
        ("gpt2", {}),
        ("llama", {"intermediate_size": 8, "attention_dropout": 0.5}),
        ("bart", {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "decoder_layers": 1, "attention_dropout": 0.5}),
    ],
)
@pytest.mark.parametrize("prepare", [fastreg.revert, fastreg.convert])
def test_hugging_face_models(name, sizes, prepare):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 20, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, **sizes}
    model = prepare(transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **sizes)))
    tokens = torch.randint(3, 20, (2, 5))
    with fastreg.backend("torch"):
        assert_samples_as_in_training(model, lambda: model(tokens)[0])


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.augment, self.mix = fastreg.augment.ImageAugment(horizontal_flip=True), fastreg.augment.MixUp(2)
        self.norm, self.dropout, self.backdrop = torch.nn.BatchNorm2d(3), torch.nn.Dropout(), 1.0

    def forward(self, x):
        y = F.dropout(self.dropout(self.norm(x) + self.backdrop), 0.1, self.training)
        return (y, x) if self.training else y


def test_everything_else_stays_and_an_error_restores_every_mode():
    model = Classifier().eval()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(KeyError), fastreg.mc_dropout(model):
        assert [name for name, layer in model.named_modules() if layer.training] == ["dropout"]
        assert (model(torch.randn(2, 3, 4, 4)) == 0).any()
        model.train()
        raise KeyError
    assert not any(modes(model))
    torch.testing.assert_close(model.state_dict(), before)


def drops(run):
    return bool((run(torch.ones(64)) == 0).any())


def test_only_the_given_part_is_sampled_however_it_is_called():
    part, other = Functional().eval(), Functional().eval()
    attributes = set(vars(part))
    with fastreg.mc_dropout(part), ThreadPoolExecutor(1) as pool:
        for run, expected in ((part, True), (part.forward, True), (part.predict, True), (other, False)):
            assert drops(run) == pool.submit(drops, run).result() == expected
        assert not drops(lambda x: F.dropout(x, training=False))
        assert not pool.submit(torch.overrides.has_torch_function, (torch.ones(1),)).result()
    assert not drops(part) and not drops(part.predict) and set(vars(part)) == attributes


def test_ctrl_c_leaves_nothing_on():
    layer = Calling(mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt), fastreg.mc_dropout(layer):
        layer(None)
    assert not drops(lambda x: nn.functional.dropout(x, training=False))
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_unknown_attention_is_pointed_out_and_can_be_switched_by_hand():
    model, x = nn.Sequential(Calling(attend), nn.Dropout(0)).eval(), torch.randn(2, 4, 4)
    with fastreg.mc_dropout(model):
        with pytest.warns(UserWarning, match="does not know Calling"):
            plain = model(x)
        model[0].training = True
        assert not torch.allclose(model(x), plain)
    assert not any(modes(model))


def test_a_compiled_model_follows_the_block():
    model, x = fastreg.weight_noise(torch.nn.Sequential(torch.nn.Linear(8, 8)), 0.1), torch.randn(4, 8)
    model.extend([Functional(), LAYERS["our dropout"]()])
    compiled = torch.compile(model, backend="eager", fullgraph=torch.__version__ >= "2.14")
    with fastreg.backend("torch"):
        assert_samples_as_in_training(compiled, lambda: compiled(x))
    torch.compiler.reset()


@pytest.mark.filterwarnings("error:mc_dropout")
def test_a_graph_break_inside_a_compiled_part():
    def forward(layer, x):
        x = nn.functional.dropout(x, 0.5, layer.training)
        torch._dynamo.graph_break()
        return F.dropout(x, 0.5, layer.training)

    model = torch.nn.Sequential(Calling(forward), Functional()).eval()
    compiled, x = torch.compile(model, backend="eager"), torch.ones(4000)
    for part, kept in ((model[0], 1 / 4), (model[1], 1 / 2), (model, 1 / 8)):
        with fastreg.mc_dropout(part):
            assert (compiled(x) != 0).float().mean() == pytest.approx(kept, abs=0.03)
        assert torch.equal(compiled(x), x)
    torch.compiler.reset()


def test_a_model_without_dropout_is_pointed_out():
    with pytest.warns(UserWarning, match="no dropout or noise") as caught, fastreg.mc_dropout(nn.Linear(2, 2)):
        pass
    assert caught[0].filename == __file__
    with pytest.raises(TypeError, match="got function"), fastreg.mc_dropout(lambda x: x):
        pytest.fail("the block ran")
