"""`convert` on Hugging Face's models, with tiny random weights."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

import fastreg
from fastreg.ops.attention import attention_op
from tests.compat.processes import finish, start
from tests.fusion.support import compiled

transformers = pytest.importorskip("transformers")

_BERT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
_GPT2 = {"n_embd": 16, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
# The class, its sizes, and how many times it attends.
MODELS = {
    "bert": ("BertForMaskedLM", _BERT, 2),
    "roberta": ("RobertaForMaskedLM", _BERT, 2),
    "distilbert": ("DistilBertForMaskedLM", {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24}, 2),
    "gpt2": ("GPT2LMHeadModel", _GPT2, 2),
    "t5": ("T5ForConditionalGeneration", _T5, 6),
    "llama": ("LlamaForCausalLM", _BERT | {"num_key_value_heads": 1, "attention_dropout": 0.1}, 2),
}
every_model = pytest.mark.parametrize("name", MODELS)


def build(name, **options):
    kind = getattr(transformers, MODELS[name][0])
    return kind(kind.config_class(vocab_size=30, **MODELS[name][1] | options)).double()


def batch(padded=True, length=8):
    tokens = torch.randint(3, 30, (3, length))
    mask = torch.arange(length) < torch.tensor([[length], [5], [2]]) if padded else torch.ones_like(tokens)
    return {"input_ids": tokens, "attention_mask": mask.long(), "decoder_input_ids": tokens}


def step(model, inputs, forward=None):
    torch.manual_seed(1)
    logits = (model if forward is None else forward)(**inputs).logits
    return logits, torch.autograd.grad(logits.sin().sum(), list(model.parameters()), materialize_grads=True)


def form(model):
    """All that `convert` may change."""
    layers = [(id(type(layer)), id(vars(layer).get("config")), sorted(vars(layer))) for layer in model.modules()]
    return layers, copy.deepcopy(vars(model.config))


def tolerance(name):
    """T5's and Llama's own norms work in float32, whatever their input."""
    return dict.fromkeys(("rtol", "atol"), 1e-4 if name in ("t5", "llama") else 1e-9)


@pytest.fixture
def attended(monkeypatch):
    """The rate of dropout in each launch of attention's forward kernel."""
    rates, real = [], attention_op.prepare

    def prepare(call, *examples):
        launch = real(call, *examples)
        return lambda *tensors: rates.append(call.settings.p) or launch(*tensors)

    monkeypatch.setattr(attention_op, "prepare", prepare)
    return rates


@every_model
@pytest.mark.parametrize("padded", [False, True])
def test_the_kernels_give_stocks_results_without_dropout(name, padded, attended):
    model, inputs = build(name).eval(), batch(padded)
    expected = step(model, inputs)
    with fastreg.backend("numba"):
        assert_close(step(fastreg.convert(model), inputs), expected, **tolerance(name))
    assert attended == [0] * MODELS[name][2]


@every_model
def test_training_agrees_with_stock_on_the_same_masks_and_the_tools_leave_no_trace(name, attended):
    model, inputs = build(name), batch()
    for _ in range(2):
        before = form(model)
        assert (
            max(fastreg.compare(model, **inputs, compiled=False, seconds=0).difference.values())
            < tolerance(name)["rtol"]
        )
        entries = fastreg.explain(model, **inputs, compiled=False).entries
        assert [entry.backend for entry in entries if "attention" in entry.steps] == ["numba"] * MODELS[name][2]
        assert form(model) == before
        fastreg.convert(model)
    attended.clear()
    assert not torch.equal(model(**inputs).logits, model(**inputs).logits)
    assert attended == [0.1] * 2 * MODELS[name][2]


def test_compare_holds_the_kernel_against_torchs_arithmetic(monkeypatch):
    real = attention_op.prepare

    def prepare(*examples):
        launch = real(*examples)
        return lambda t, out: (launch(t, out), out.result.mul_(2))

    monkeypatch.setattr(attention_op, "prepare", prepare)
    assert fastreg.compare(build("bert"), **batch(), compiled=False, seconds=0).difference["outputs"] > 1e-3


@pytest.mark.parametrize("name", ["bert", "gpt2", "t5"])
def test_checkpoints_and_the_compile_backend_draw_the_same_numbers(name):
    stock, inputs = build(name, use_cache=False), batch()
    model = fastreg.convert(copy.deepcopy(stock))
    expected = step(model, inputs)
    for each in (model, stock):
        assert_close(step(each, inputs, compiled(each)), expected, **tolerance(name))
    model.gradient_checkpointing_enable()
    assert_close(step(model, inputs), expected)


@pytest.mark.parametrize(("name", "cache"), [("gpt2", None), ("gpt2", "static"), ("t5", None), ("llama", None)])
def test_generation(name, cache, attended):
    model, inputs = build(name).eval(), batch()
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True, "num_beams": 2}

    def generate():
        mask = inputs["attention_mask"].flip(1)  # padded on the left
        found = model.generate(inputs["input_ids"], attention_mask=mask, cache_implementation=cache, **options)
        return found.sequences, found.logits

    expected = generate()
    fastreg.convert(model)
    assert_close(generate(), expected)
    with fastreg.backend("numba"):
        assert_close(generate(), expected)
    assert attended


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_eager_attention_can_still_be_chosen_for_its_weights(name, attended):
    stock, inputs = build(name).eval(), batch()
    model = fastreg.convert(copy.deepcopy(stock))
    for each in (stock, model):
        each.set_attn_implementation("eager")
    expected = stock(**inputs, output_attentions=True).attentions
    assert len(expected) == 2
    assert_close(model(**inputs, output_attentions=True).attentions, expected)
    model.set_attn_implementation("sdpa")
    model.train()(**inputs)
    assert attended == [0.1] * 2


@pytest.mark.parametrize(("weight", "input"), [(torch.float32, torch.bfloat16), (torch.float16, torch.float32)])
def test_t5s_norm_in_mixed_precision_and_captured(weight, input):
    stock, x = build("t5").encoder.final_layer_norm.to(weight), 1e6 * torch.randn(3, 16, dtype=input)
    layer = fastreg.convert(copy.deepcopy(stock))
    for each in (layer, torch.fx.symbolic_trace(torch.nn.Sequential(layer))):
        assert_close(each(x), stock(x))


@every_model
def test_revert_undoes_it_all(name):
    model, inputs = build(name), batch()
    before, expected = form(model), step(model, inputs)
    assert form(fastreg.convert(fastreg.convert(model))) != before
    assert form(fastreg.revert(model)) == before
    assert_close(step(model, inputs), expected, rtol=0, atol=0)


def test_a_model_that_shares_the_config_is_left_alone(attended):
    model = build("bert")
    other = type(model)(model.config)
    fastreg.convert(torch.nn.Sequential(model))  # as sentence-transformers holds it
    other(**batch())
    assert attended == []
    model(**batch())
    assert attended == [0.1] * 2


@pytest.mark.parametrize("converted_first", [False, True])
def test_the_function_in_the_registry_at_the_call_is_the_one_that_runs(converted_first, attended):
    def halved(layer, query, key, value, mask, dropout=0.0, **_):
        out = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, dropout)
        assert out.is_contiguous() or not dropout  # as torch's is
        return out.transpose(1, 2) / 2, None

    stock, inputs = build("bert").eval(), batch()
    model, registry = copy.deepcopy(stock), transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    if converted_first:
        fastreg.convert(model)(**inputs)
    registry["sdpa"] = halved
    try:
        assert_close(step(fastreg.convert(model), inputs), step(stock, inputs))
        attended.clear()
        model.train()(**inputs)
    finally:
        del registry["sdpa"]
    assert attended == [0.1] * 2


def test_helpers_that_test_the_config_see_sdpa():
    model, seen = fastreg.convert(build("bert")), []
    layer = model.bert.encoder.layer[0].attention.self
    layer.query.register_forward_hook(lambda *_: seen.append(layer.config._attn_implementation))
    model(**batch())
    assert seen == ["sdpa"] and layer.config is model.config


@pytest.mark.parametrize("name", ["gpt2", "t5"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_converted_and_has_a_config_of_its_own(name, duplicate):
    model, inputs = fastreg.convert(build(name)), batch()
    expected, twin = step(model, inputs), duplicate(model)
    model.set_attn_implementation("eager")
    assert_close(step(twin, inputs), expected, rtol=0, atol=0)
    configs = {id(layer.config) for layer in fastreg.revert(twin).modules() if hasattr(layer, "config")}
    assert configs == {id(layer.config) for layer in twin.modules() if isinstance(layer, transformers.PreTrainedModel)}


LOAD = """
import sys, torch, transformers
inputs, in_eval, in_training = torch.load(f"{sys.argv[1]}/results.pt")
model = transformers.AutoModelForSeq2SeqLM.from_pretrained(sys.argv[1], dtype=torch.float64)
torch.testing.assert_close(model(**inputs).logits, in_eval, rtol=1e-4, atol=1e-4)
assert "fastreg" not in sys.modules

model = torch.load(f"{sys.argv[1]}/model.pt", weights_only=False)
torch.manual_seed(1)
torch.testing.assert_close(model(**inputs).logits, in_training)
"""


def test_another_process_loads_the_checkpoint_without_fastreg_and_then_the_pickle(tmp_path):
    model, inputs = fastreg.convert(build("t5")), batch()
    model.save_pretrained(tmp_path)
    assert not any("fastreg" in path.read_text() for path in tmp_path.glob("*.json"))
    torch.save(model, tmp_path / "model.pt")
    in_training = step(model, inputs)[0]
    torch.save((inputs, model.eval()(**inputs).logits, in_training), tmp_path / "results.pt")
    finish(start("-c", LOAD, str(tmp_path)))


def test_other_models_do_not_load_transformers():
    program = "import sys, torch, fastreg; fastreg.convert(torch.nn.ReLU()); assert 'transformers' not in sys.modules"
    finish(start("-c", program))
