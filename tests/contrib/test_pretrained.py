"""Models of the transformers library, built on the meta device, against `from_pretrained`."""

import pytest

import hal
from support.pages import code_of
from support.processes import run_python
from support.readers import file_at

pytestmark = [pytest.mark.torch, pytest.mark.timeout(600)]
torch = pytest.importorskip("torch", reason="PyTorch is not installed; `tox -e frameworks` has it")
transformers = pytest.importorskip("transformers", reason="`tox -e frameworks` has transformers")

SLOW = pytest.mark.slow
BERT = "sentence-transformers/all-MiniLM-L6-v2"
IDS = torch.tensor([[1, 20, 23, 17, 2]])
TEXT, PAIR = {"input_ids": IDS}, {"input_ids": IDS, "decoder_input_ids": IDS}
IMAGE = {"pixel_values": torch.linspace(-1, 1, 3 * 32 * 32).reshape(1, 3, 32, 32)}
SMALL = {"vocab_size": 32, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def hollow(cls, config):
    with torch.device("meta"):
        return getattr(cls, "from_config", cls)(config).eval()


def assert_same_outputs(model, original, inputs):
    with torch.no_grad():
        torch.testing.assert_close(model(**inputs)[0], original.eval()(**inputs)[0])


@pytest.mark.parametrize(
    ("repository", "kinds", "inputs"),
    [
        (BERT, ["AutoModel"], TEXT),
        ("distilbert/distilgpt2", ["AutoModel", "AutoModelForCausalLM"], TEXT),
        pytest.param("google-t5/t5-small", ["AutoModelForSeq2SeqLM"], PAIR, marks=SLOW),
        pytest.param(
            "microsoft/resnet-50",
            ["AutoModel", "AutoModelForImageClassification"],
            IMAGE,
            marks=SLOW,
        ),
    ],
    ids=["BERT", "GPT-2", "T5", "ResNet"],
)
def test_a_real_checkpoint_gives_the_right_outputs_in_place(repository, kinds, inputs, shm_folder):
    config = transformers.AutoConfig.from_pretrained(repository)
    with hal.publish_file("model", repository) as bundle:
        for cls in (getattr(transformers, kind) for kind in kinds):
            model = hollow(cls, config)
            assert hal.load_state_dict(model, bundle.attach(framework="torch")).missing_keys == []
            assert_same_outputs(model, cls.from_pretrained(repository), inputs)
            places = {file_at(each.data_ptr()) for each in model.parameters()}
            assert places == {str(shm_folder / "model.bundle")}


def test_the_code_in_the_manual_runs_and_its_model_is_then_there_offline(pytestconfig, monkeypatch):
    exec(code_of(pytestconfig.rootpath / "docs/checkpoints.md", "py"), names := {})
    with names["bundle"] as bundle:
        assert names["hidden"].shape == (1, 3, 384)
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        code = f"print(hal.publish_file('again', {BERT!r}).nbytes)"
        assert run_python(code) == f"{bundle.nbytes}\n"


def test_old_names_are_understood_and_a_prefix_is_removed_or_added():
    config = transformers.BertConfig(**SMALL)
    original = transformers.BertForMaskedLM(config)
    state = {
        key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for key, tensor in original.state_dict().items()
    }
    hal.load_state_dict(model := hollow(transformers.BertForMaskedLM, config), state)
    assert_same_outputs(model, original, TEXT)

    base = hollow(transformers.BertModel, config)
    result = hal.load_state_dict(base, state, strict=False)
    assert result.missing_keys == ["pooler.dense.weight", "pooler.dense.bias"]
    assert {key.partition(".")[0] for key in result.unexpected_keys} == {"cls"}

    original = transformers.GPT2LMHeadModel(config := transformers.GPT2Config(**SMALL))
    model = hollow(transformers.GPT2LMHeadModel, config)
    state = original.transformer.state_dict() | {"h.0.attn.bias": torch.ones(1)}
    assert hal.load_state_dict(model, state).unexpected_keys == ["h.0.attn.bias"]
    assert_same_outputs(model, original, TEXT)


def test_a_checkpoint_with_more_layers_or_with_no_head_is_refused():
    state = transformers.BertForPreTraining(
        transformers.BertConfig(**SMALL | {"num_hidden_layers": 2})
    ).state_dict()
    config = transformers.BertConfig(**SMALL)
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"bert\.encoder\.layer\.1\.'):
        hal.load_state_dict(hollow(transformers.BertModel, config), state)
    with pytest.raises(RuntimeError, match=r'(?s)Missing key.*"classifier\.weight".*from_pretr'):
        hal.load_state_dict(hollow(transformers.BertForSequenceClassification, config), state)


def test_rotary_frequencies_are_computed_and_a_buffer_that_the_model_cannot_make_is_named():
    original = transformers.LlamaForCausalLM(config := transformers.LlamaConfig(**SMALL))
    model = hollow(transformers.LlamaForCausalLM, config)
    model.model.rotary_emb.register_buffer("own", torch.ones(2, device="meta"), persistent=False)
    result = hal.load_state_dict(model, original.state_dict(), strict=False)
    assert result.missing_keys == ["model.rotary_emb.own"]
    assert_same_outputs(model, original, TEXT)


def test_a_checkpoint_unties_what_its_configuration_ties():
    original = transformers.T5ForConditionalGeneration(config := transformers.T5Config(**SMALL))
    original.lm_head.weight = torch.nn.Parameter(torch.rand(32, 8))
    state = {k: v for k, v in original.state_dict().items() if "embed_tokens" not in k}
    model = hollow(transformers.T5ForConditionalGeneration, config)
    assert model.lm_head.weight is model.shared.weight
    hal.load_state_dict(model, state)
    assert model.decoder.embed_tokens.weight is model.shared.weight is not model.lm_head.weight
    assert_same_outputs(model, original, PAIR)
