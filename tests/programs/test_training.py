"""Each model, at its real depth, trains as in PyTorch: jitted, clipped, scheduled, saved and resumed."""

import json
from dataclasses import asdict

import pytest
import safetensors.torch
import torch
import transformers

from benchmarks.references import TorchResNet
from nbgrad import Context, Tensor, jit, models, nn
from nbgrad.models import GPT2, Bert, Llama, Mistral, Mixtral, Qwen2, Qwen3, ResNet, Whisper
from nbgrad.nn.state import get_parameters, get_state_dict, load_state_dict, safe_load, safe_save
from tests.models.references import randomised, small_llama

TOKENS = torch.tensor([[5, 90, 17, 3, 44, 44, 8], [1, 2, 3, 4, 5, 6, 7]])
STEPS, SAVED_AFTER = 5, 2


def gpt2(folder):
    config = transformers.GPT2Config(vocab_size=97, n_embd=16, n_head=2, n_layer=12, n_positions=8, eos_token_id=None)
    (theirs := randomised(transformers.GPT2LMHeadModel(config))).save_pretrained(folder)
    return GPT2, theirs, [TOKENS], lambda tokens: theirs(tokens).logits


def llama(folder):
    theirs = small_llama(num_hidden_layers=30, hidden_size=16, intermediate_size=24, tie_word_embeddings=True)
    theirs.save_pretrained(folder)
    return Llama, theirs, [TOKENS], lambda tokens: theirs(tokens).logits


def relative(kind, layers, **changes):
    def family(folder):
        sizes = {"num_hidden_layers": layers, "hidden_size": 16, "intermediate_size": 24}
        (theirs := small_llama(kind.__name__.lower(), **sizes, **changes)).save_pretrained(folder)
        return kind, theirs, [TOKENS], lambda tokens: theirs(tokens).logits

    return pytest.param(family, id=kind.__name__.lower(), marks=pytest.mark.models)


RELATIVES = [
    relative(Mistral, 32, sliding_window=3),
    relative(Mixtral, 32),
    relative(Qwen2, 24, tie_word_embeddings=True),
    relative(Qwen3, 28, head_dim=8),
]


def bert(folder):
    config = transformers.BertConfig(vocab_size=97, hidden_size=16, num_attention_heads=2, intermediate_size=24)
    (theirs := randomised(transformers.BertModel(config, add_pooling_layer=False))).save_pretrained(folder)
    return Bert, theirs, [TOKENS, (torch.arange(7) < torch.tensor([[7], [4]])).long()], lambda *x: theirs(*x)[0]


def resnet(folder):
    config = {"architecture": "resnet18", "num_classes": 7, "width": 4}
    theirs = randomised(TorchResNet(**config)).train()
    safetensors.torch.save_file(theirs.state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return ResNet, theirs, [torch.randn(8, 3, 96, 72)], theirs


def whisper(folder):
    sizes = {"vocab_size": 97, "d_model": 12, "max_source_positions": 20, "max_target_positions": 8}
    sizes |= {"encoder_ffn_dim": 20, "decoder_ffn_dim": 20, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    sizes |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 89)
    theirs = randomised(transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes)))
    theirs.save_pretrained(folder)
    inputs = [torch.randn(2, 80, 40), TOKENS]
    return Whisper, theirs, inputs, lambda features, tokens: theirs(features, decoder_input_ids=tokens).logits


def efficientnet(folder):
    from tests.models.diffusion import save_efficientnet

    theirs = save_efficientnet(folder, "efficientnet_b0").train()
    # With fewer pixels in the last batch norms, PyTorch in float32 is itself 0.2% from PyTorch in float64.
    return models.EfficientNet, theirs, [torch.randn(8, 3, 96, 72)], theirs


def clip(folder):
    from tests.models.diffusion import small_clip

    (theirs := small_clip(num_hidden_layers=12)).save_pretrained(folder)
    return models.CLIPText, theirs, [TOKENS], lambda tokens: theirs(tokens)[0]


def unet(folder):
    from tests.models.diffusion import small_unet

    sizes = asdict(models.UNetConfig(block_out_channels=(8, 8, 8, 8), norm_num_groups=2, attention_head_dim=2))
    (theirs := small_unet(**sizes | {"cross_attention_dim": 12})).save_pretrained(folder)
    inputs = [torch.randn(2, 4, 16, 16), torch.tensor([900, 20]), torch.randn(2, 5, 12)]
    return models.UNet, theirs, inputs, lambda *given: theirs(*given).sample


def autoencoder(folder):
    from tests.models.diffusion import small_autoencoder

    (theirs := small_autoencoder((8, 8, 8, 8), layers_per_block=2)).save_pretrained(folder)
    return models.Autoencoder, theirs, [torch.randn(2, 3, 48, 40)], lambda images: theirs(images).sample


VISION = [pytest.param(family, marks=pytest.mark.models) for family in (efficientnet, clip, unet, autoencoder)]


def optimised(optim, schedulers, parameters):
    # A large eps, or Adam would magnify the rounding errors of gradients that are 0, as those of the keys' biases are.
    optimizer = optim.AdamW(parameters, eps=1e-3)
    return optimizer, schedulers.OneCycleLR(optimizer, 0.01, total_steps=8)


def by_pytorch(model, forward, inputs):
    parameters = list(model.requires_grad_().parameters())
    optimizer, scheduler = optimised(torch.optim, torch.optim.lr_scheduler, parameters)
    for _ in range(STEPS):
        optimizer.zero_grad()
        (loss := -forward(*inputs).log_softmax(-1)[..., 1].mean()).backward()
        yield from (loss.item(), torch.nn.utils.clip_grad_norm_(parameters, 0.5).item())
        optimizer.step()
        scheduler.step()


class Run:
    def __init__(self, model):
        self.model = model
        self.optimizer, self.scheduler = optimised(nn.optim, nn.lr_scheduler, get_parameters(model))

    @jit
    @Tensor.train()
    def step(self, *inputs):
        self.optimizer.zero_grad()
        loss = (-self.model(*inputs).log_softmax(-1)[..., 1].mean()).backward()
        norm = nn.clip_grad_norm_(self.optimizer.params, 0.5)
        self.optimizer.step()
        self.scheduler.step()
        return loss, norm


@pytest.mark.filterwarnings("error:jit")
@pytest.mark.parametrize("device", ["CPU", pytest.param("WEBGPU", marks=pytest.mark.models)])
@pytest.mark.parametrize("family", [gpt2, llama, *RELATIVES, bert, resnet, whisper, *VISION])
def test_a_model_trains_and_resumes_as_in_pytorch(family, device, needs_device, tmp_path):
    kind, theirs, inputs, forward = family(tmp_path)
    with Context(DEV=needs_device(device)):
        run, given, found = Run(kind.from_pretrained(tmp_path)), list(map(Tensor, inputs)), []
        for number in range(STEPS):
            if number == SAVED_AFTER:
                safe_save(get_state_dict(run), tmp_path / "run.safetensors")
                run = Run(kind.from_pretrained(tmp_path))
                load_state_dict(run, safe_load(tmp_path / "run.safetensors"), verbose=False)
            found += [x.item() for x in run.step(*given)]
    expected = list(by_pytorch(theirs, forward, inputs))
    assert found == pytest.approx(expected, rel=2e-3) and run.step.trace_count == 1
    assert expected[-2] < 0.95 * expected[0] and expected[1] > 0.5  # it learns, and it is clipped


@pytest.mark.filterwarnings("error:jit")
def test_one_model_does_so_on_a_gpu_driver(needs_device, tmp_path):
    """A software driver takes up to a minute to compile each model's shaders, so the others are slow tests."""
    test_a_model_trains_and_resumes_as_in_pytorch(gpt2, "WEBGPU", needs_device, tmp_path)
