"""A model that is built without holding its weights has those of the plain factory."""

import copy
import io
import pickle
import threading

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.jobs import assert_same_bits
from torch import nn

from thalweg.core import models
from thalweg.core.lazy_tensors import is_placeholder
from thalweg.engine.deferred.building import build_deferred, fill_placeholders
from thalweg.runs.identity import weights_digest

WIDTH = 160


def stack(depth=8):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(depth)))


def each(initialise):
    """Change every layer once all are built, when the early ones have been freed."""

    def factory():
        model = stack()
        with torch.no_grad():
            for layer in model:
                initialise(layer.weight)
        return model

    return factory


def rescaled_by_its_output():
    model = stack()
    for layer in model:
        layer.weight.data /= layer(torch.randn(200, WIDTH)).std().item()
    return model


def tied_with_buffers():
    model = stack()
    model[7].weight = model[0].weight
    model.register_buffer("gram", model[1].weight.detach() @ model[2].weight.detach())
    model.register_buffer("table", torch.rand(WIDTH, WIDTH), persistent=False)
    model.plain = model[3].weight.detach() * 2
    model.append(nn.Linear(WIDTH, WIDTH)).extend(stack())
    return model


def copied_and_then_changed():
    first = stack(4)
    model = nn.Sequential(first, *(copy.deepcopy(first) for _ in range(3)))
    nn.init.zeros_(first[0].weight)
    return model


def from_a_small_tensor_that_changes():
    model, row = stack(), torch.ones(WIDTH)
    for layer in model:
        layer.weight.data.mul_(row.add_(1))
    return model


def with_its_own_generator():
    generator = torch.Generator().manual_seed(3)
    return each(lambda weight: weight.normal_(generator=generator))()


def in_another_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        return each(lambda weight: weight.add_(torch.randn(WIDTH, WIDTH)))()
    finally:
        torch.set_default_dtype(torch.float32)


def row_by_row():
    model = stack()
    for row in range(WIDTH):
        for layer in model[:6]:
            layer.weight.data[row] *= row
    return model


def after_a_failed_write(weight):
    with pytest.raises(RuntimeError):
        weight.copy_(torch.ones(3))


def on_meta_and_then_initialised():
    with torch.device("meta"):
        model = stack()
    for layer in model.to_empty(device="cpu"):
        layer.reset_parameters()
    return model


def channels_last():
    layers = (nn.Conv2d(48, 48, 3) for _ in range(6))
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def gpt2():
    config = transformers.GPT2Config(
        n_embd=WIDTH, n_layer=2, n_head=2, vocab_size=300, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def llama():
    sizes = {"hidden_size": 256, "intermediate_size": 300, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=300)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


RECORDED = {
    "default": stack,
    "truncated": each(lambda weight: nn.init.trunc_normal_(weight, a=-1, b=1)),
    "orthogonal": each(nn.init.orthogonal_),
    "spectral norm": each(lambda weight: weight.div_(torch.linalg.matrix_norm(weight, 2))),
    "nuclear norm": each(lambda weight: weight.div_(weight.norm("nuc"))),
    "spectral radius": each(lambda weight: weight.div_(torch.linalg.eigvals(weight).abs().max())),
    "singular values": each(lambda weight: weight.mul_(torch.linalg.svdvals(weight))),
    "listed entries": each(lambda weight: weight.add_(torch.tensor([weight[0, 0]]))),
    "sparse": each(lambda weight: nn.init.sparse_(weight, 0.5)),
    "in part": each(lambda weight: weight[: WIDTH // 2].normal_()),
    "assigned": each(lambda weight: setattr(weight, "data", (weight + 1).T.contiguous())),
    "failed write": each(after_a_failed_write),
    "converted": lambda: stack().double(),
    "encoder": lambda: nn.Transformer(WIDTH, 2, 2, 1, 200, batch_first=True),
    "lstm": lambda: nn.LSTM(WIDTH, WIDTH, 4),
    **{
        factory.__name__: factory
        for factory in (
            *(rescaled_by_its_output, tied_with_buffers, copied_and_then_changed, row_by_row),
            *(from_a_small_tensor_that_changes, with_its_own_generator, in_another_default_dtype),
            *(on_meta_and_then_initialised, channels_last, gpt2, llama),
        )
    },
}


def through_numpy(weight):
    weight.detach().numpy()[0] = 1


def in_a_thread():
    model = stack()
    thread = threading.Thread(target=model[0].weight.data.mul_, args=(2,))
    thread.start()
    thread.join()
    return model


def from_a_sparse_tensor():
    places = torch.arange(WIDTH * WIDTH).unsqueeze(0)
    sparse = torch.sparse_coo_tensor(places, torch.rand(WIDTH * WIDTH), check_invariants=True)
    model = stack()  # by whose end the sparse tensor's values would have been freed
    model[0].weight.data += sparse.to_dense().view(WIDTH, WIDTH)
    return model


def saved_and_loaded():
    model, file = stack(), io.BytesIO()
    torch.save(stack().state_dict(), file)
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return model


def from_a_file():
    save_file({"weight": torch.randn(WIDTH, WIDTH)}, "weight.safetensors")
    return each(lambda weight: weight.copy_(load_file("weight.safetensors")["weight"]))()


def pretrained():
    gpt2().save_pretrained("gpt2")
    return transformers.GPT2LMHeadModel.from_pretrained("gpt2")


HELD = {
    "numpy()": each(through_numpy),
    "tolist()": each(lambda weight: weight.add_(weight.tolist()[0][0])),
    "starts a thread": in_a_thread,
    "sparse": from_a_sparse_tensor,
    "aten.t_": each(lambda weight: weight.t_()),
    "loads it": saved_and_loaded,
    "copies it": from_a_file,
    "held whole": pretrained,
}


def assert_builds_alike(factory):
    deferred, plain = build_deferred(factory, seed=5), models.build(factory, seed=5)
    assert all(is_placeholder(p) for p in deferred.parameters() if p.nbytes >= 2**16)
    assert any(map(is_placeholder, deferred.parameters()))
    fill_placeholders(deferred)
    assert_same_bits(deferred, plain)
    assert [p.stride() for p in deferred.parameters()] == [p.stride() for p in plain.parameters()]
    assert_same_bits(models.buffers_of(deferred), models.buffers_of(plain))
    assert_same_bits(*({"plain": getattr(one, "plain", 0)} for one in (deferred, plain)))
    assert [*models.parameters_of(deferred)] == [*models.parameters_of(plain)]
    assert weights_digest(deferred) == weights_digest(plain)


@pytest.mark.many_cases
@pytest.mark.parametrize("name", RECORDED)
def test_the_weights_are_computed_again_with_the_same_bits(name, capsys):
    assert_builds_alike(RECORDED[name])
    assert "shard=True" not in capsys.readouterr().err


@pytest.mark.many_cases
@pytest.mark.parametrize("cause", HELD)
def test_what_cannot_be_recorded_is_held_and_the_cause_is_named(cause, capsys):
    assert_builds_alike(HELD[cause])
    assert cause in capsys.readouterr().err


def test_only_a_few_tensors_are_in_memory_while_the_factory_runs():
    held = []

    def factory():
        model = each(nn.init.orthogonal_)()
        with torch._C.DisableTorchFunction():  # or asking for a storage would bring it back
            held.extend(len(layer.weight.untyped_storage()) > 0 for layer in model)
        return model

    build_deferred(factory, seed=0)
    assert len(held) == 8
    assert sum(held) <= 4


def test_computing_the_weights_leaves_the_global_state_and_does_not_depend_on_it():
    factory = each(lambda weight: weight.div_(torch.rand(2000, 500).sum()))
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        deferred, plain = build_deferred(factory, 0), models.build(factory, 0)
        torch.set_num_threads(1)
        state = torch.get_rng_state()
        fill_placeholders(deferred)
        assert torch.get_num_threads() == 1
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(torch.get_rng_state(), state)
    assert_same_bits(deferred, plain)


def test_layers_that_exist_already_keep_their_weights():
    backbone = stack(2)
    before = copy.deepcopy(backbone)

    def factory():
        head = nn.Linear(WIDTH, WIDTH)
        head.weight = backbone[0].weight
        return nn.Sequential(backbone, head, stack())

    assert is_placeholder(build_deferred(factory, seed=0)[2][0].weight)
    assert_same_bits(backbone, before)


def test_a_parameter_that_exists_already_is_not_emptied_if_it_is_shared_or_converted():
    teacher, backbone = stack(1), stack(2)
    before = copy.deepcopy(nn.Sequential(teacher, backbone))
    before[1].double()

    def factory():
        student = stack()
        student[0].weight = teacher[0].weight
        return nn.Sequential(backbone.double(), student)

    assert is_placeholder(build_deferred(factory, seed=0)[1][1].weight)
    assert_same_bits(teacher, before[0])
    assert_same_bits(backbone, before[1])


def test_a_factory_that_raises_leaves_what_it_has_built_usable():
    built = []

    def factory():
        built.append(stack())
        raise KeyError("width")

    with pytest.raises(KeyError, match="width"):
        build_deferred(factory, seed=0)
    assert_same_bits(built[0], models.build(stack, seed=0))


def test_a_parameter_that_can_have_no_placeholder_is_named(capsys):
    def factory():
        model = stack(1)
        model.codes = nn.Parameter(torch.randint(9, (WIDTH, WIDTH)), requires_grad=False)
        return model

    assert torch.equal(build_deferred(factory, 0).codes, models.build(factory, 0).codes)
    assert "'codes' is a Parameter of torch.int64 on cpu" in capsys.readouterr().err


def test_lazy_layers_have_the_model_built_whole(capsys):
    def factory():
        return stack().append(nn.LazyLinear(3))

    assert_same_bits(build_deferred(factory, 0)[:8], models.build(factory, 0)[:8])
    assert "lazy layers" in capsys.readouterr().err


def test_a_copy_for_another_process_is_small_and_has_no_values():
    sent = pickle.dumps(build_deferred(stack, seed=0))
    assert len(sent) < 4 * WIDTH * WIDTH
    with pytest.raises(ValueError, match="The model has no weights"):
        fill_placeholders(pickle.loads(sent))
