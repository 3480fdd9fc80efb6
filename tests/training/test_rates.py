"""`set_rates` leaves a model as its library would have built it with those rates."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.overrides import TorchFunctionMode

import fastreg
from fastreg.training.rates import kinds_of_rate

DROPOUT, ATTENTION, PATH = 0.11, 0.22, 0.3


class AppliedRates(TorchFunctionMode):
    """The rates that torch's functions are called with."""

    def __init__(self):
        super().__init__()
        self.rates = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, kwargs or {}
        position = {"dropout": 1, "scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}.get(name)
        if position and (rate := args[position] if len(args) > position else kwargs.get("p", kwargs.get("dropout_p"))):
            self.rates.append((name, rate))
        return func(*args, **kwargs)


def applied(model, *inputs, **keywords):
    with torch.no_grad(), AppliedRates() as seen:
        model.train()(*inputs, **keywords)
    return seen.rates


def path_rates(model):
    """Those above 0."""
    paths = [layer for layer in model.modules() if type(layer).__name__.endswith(("DropPath", "StochasticDepth"))]
    return [rate for path in paths if (rate := path.p if hasattr(path, "p") else path.drop_prob)]


def test_torchs_transformer_keeps_attention_apart_and_none_changes_nothing():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.5), torch.randn(3, 2, 8)
    assert fastreg.set_rates(layer, attention_dropout=ATTENTION) is layer
    assert [rate for _, rate in applied(layer, x)] == [ATTENTION, 0.5, 0.5, 0.5]
    assert [rate for _, rate in applied(fastreg.set_rates(layer, dropout=DROPOUT), x)] == [ATTENTION, *[DROPOUT] * 3]


def test_every_kind_of_dropout_layer_and_an_rnn():
    layers = [nn.Dropout2d(), nn.AlphaDropout(), fastreg.nn.Dropout(), fastreg.nn.GaussianDropout(0.5)]
    rnn, noise = nn.LSTM(2, 2, num_layers=2), fastreg.nn.DropBlock2d(0.5)
    fastreg.set_rates(nn.ModuleList([*layers, rnn, noise]), dropout=DROPOUT)
    assert [layer.p for layer in layers] + [rnn.dropout, noise.p] == [DROPOUT] * 5 + [0.5]
    assert fastreg.set_rates(nn.Dropout(), dropout=0).p == 0


SMALL = {"vocab_size": 16, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
SEQ2SEQ = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
HUGGING_FACE = {  # other options, and the config's names for dropout and for attention dropout
    "bert": ({"intermediate_size": 8}, ["hidden_dropout_prob"], "attention_probs_dropout_prob"),
    "distilbert": ({"hidden_dim": 8}, ["dropout"], "attention_dropout"),
    "gpt2": ({}, ["resid_pdrop", "embd_pdrop"], "attn_pdrop"),
    "bart": (SEQ2SEQ, ["dropout", "activation_dropout"], "attention_dropout"),
    "llama": ({"intermediate_size": 8}, [], "attention_dropout"),
    "persimmon": ({"intermediate_size": 8}, ["hidden_dropout"], "attention_dropout"),
}


@pytest.mark.parametrize("name", HUGGING_FACE)
def test_hugging_faces_models(name):
    transformers = pytest.importorskip("transformers")
    options, dropouts, attention = HUGGING_FACE[name]

    def build(dropout, attention_dropout):
        rates = dict.fromkeys(dropouts, dropout) | {attention: attention_dropout}
        return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **SMALL, **options, **rates))

    model = fastreg.set_rates(build(0.0, 0.0), dropout=DROPOUT if dropouts else None, attention_dropout=ATTENTION)
    tokens = torch.randint(1, 16, (2, 5))
    assert applied(model, tokens) == applied(build(DROPOUT, ATTENTION), tokens) != []


def test_t5_tells_attention_weights_from_the_layer_around_them():
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    model = fastreg.set_rates(transformers.T5EncoderModel(config), dropout=DROPOUT, attention_dropout=ATTENTION)
    assert [rate for _, rate in applied(model, torch.ones(1, 3, dtype=int))] == [DROPOUT, ATTENTION, *[DROPOUT] * 4]
    assert config.dropout_rate == 0.1


@pytest.mark.parametrize(
    ("name", "options", "rates"),
    [
        ("test_vit", {"img_size": 32}, ["drop_rate", "pos_drop_rate", "proj_drop_rate"]),
        ("test_resnet", {"zero_init_last": False}, ["drop_rate"]),
        ("test_convnext", {}, None),
    ],
)
@pytest.mark.parametrize("built_with", [0.0, 0.5])
def test_timms_models(name, options, rates, built_with):
    timm = pytest.importorskip("timm")
    model = timm.create_model(name, drop_path_rate=built_with, **options).eval()
    images, keys = torch.randn(8, 3, 32, 32), list(model.state_dict())
    before = model(images)
    fastreg.set_rates(model, drop_path=PATH)
    assert torch.equal(model(images), before) and list(model.state_dict()) == keys
    assert path_rates(model) == pytest.approx(path_rates(timm.create_model(name, drop_path_rate=PATH, **options)))
    with fastreg.backend("torch"):
        assert not torch.equal(model.train()(images), model(images))
        if rates:
            attention = {"attn_drop_rate": ATTENTION} if "vit" in name else {}
            fastreg.set_rates(model, dropout=DROPOUT, attention_dropout=attention.get("attn_drop_rate"), drop_path=0)
            built = timm.create_model(name, **options, **dict.fromkeys(rates, DROPOUT), **attention)
            assert applied(model, images) == applied(built, images) != []


def test_torchvisions_swin():
    models = pytest.importorskip("torchvision.models")

    def build(dropout, attention_dropout, drop_path):
        return models.SwinTransformer([4, 4], 8, [2, 2], [2, 2], [2, 2], 1.0, dropout, attention_dropout, drop_path)

    model = fastreg.set_rates(build(0.0, 0.0, 0.0), dropout=DROPOUT, attention_dropout=ATTENTION, drop_path=PATH)
    built, images = build(DROPOUT, ATTENTION, PATH), torch.randn(1, 3, 16, 16)
    assert applied(model, images) == applied(built, images) != []
    assert path_rates(model) == pytest.approx(path_rates(built))


@given(st.integers(1, 9), st.floats(0, 1))
def test_drop_path_rises_linearly_to_the_last_block(blocks, rate):
    model = fastreg.set_rates(nn.Sequential(*(fastreg.nn.DropPath(0.5) for _ in range(blocks))), drop_path=rate)
    assert model[-1].p == rate
    assert [path.p for path in model][:-1] == pytest.approx([rate * i / (blocks - 1) for i in range(blocks - 1)])


def test_a_schedule_reaches_a_converted_model():
    model, x = fastreg.convert(nn.Sequential(nn.ReLU(), nn.Dropout(0.5))), torch.ones(200, 100)
    for rate in (0.5, 0.5, 0.5, 0.1, 0.0, 0.9):
        assert float((fastreg.set_rates(model, dropout=rate)(x) == 0).float().mean()) == pytest.approx(rate, abs=0.02)


def timms_vit():
    vit = pytest.importorskip("timm.models.vision_transformer").VisionTransformer
    return vit(8, 4, num_classes=2, embed_dim=8, depth=2, num_heads=2, drop_path_rate=0.1), torch.randn(4, 3, 8, 8)


def torchvisions_blocks():
    models = pytest.importorskip("torchvision.models")
    blocks = [models.convnext.CNBlock(4, 1.0, 0.1) for _ in range(2)]
    encoder = models.vision_transformer.EncoderBlock(2, 8, 8, 0.1, 0.1)
    return nn.Sequential(*blocks, nn.Flatten(2), encoder), torch.randn(4, 4, 2, 4)


def hugging_faces_bert():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(**SMALL | {"num_hidden_layers": 1}, intermediate_size=8)
    return transformers.BertModel(config), torch.randint(1, 16, (2, 5))


@pytest.mark.parametrize("build", [timms_vit, torchvisions_blocks, hugging_faces_bert])
def test_a_schedule_does_not_compile_a_converted_model_again_and_again(build):
    torch.compiler.reset()
    model, x = build()
    compiled = torch.compile(fastreg.convert(model).train(), backend="fastreg")
    kinds = kinds_of_rate(model)
    for step in range(1, 12):
        fastreg.set_rates(model, **dict.fromkeys(kinds, step / 20))
        torch.manual_seed(step)
        expected = model(x)[0]
        torch.manual_seed(step)
        with torch.compiler.set_stance("fail_on_recompile" if step > 2 else "default"):
            torch.testing.assert_close(compiled(x)[0], expected)
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("rates", "message"),
    [
        ({"dropout": 0.1, "drop_path": 0.1}, "no drop path layers"),
        ({"dropout": 0.1, "attention_dropout": 0.0}, "no attention dropout layers"),
        ({"dropout": 1.5}, "dropout has to be between 0 and 1"),
        ({"dropout": float("nan")}, "dropout has to be between 0 and 1"),
        ({"dropout": 1.0}, "1"),  # Gaussian dropout's variance would be infinite
    ],
)
def test_a_refusal_changes_nothing(rates, message):
    model = nn.Sequential(nn.Dropout(0.5), fastreg.nn.GaussianDropout(0.5))
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=message):
        fastreg.set_rates(model, **rates)
    assert repr(model) == repr(before)


def test_a_rate_that_would_do_nothing_is_refused():
    with pytest.raises(ValueError, match="no dropout layers"):
        fastreg.set_rates(nn.GRU(2, 2), dropout=0.1)
    with pytest.raises(TypeError, match="Module"):
        fastreg.set_rates(lambda: None, dropout=0.1)
