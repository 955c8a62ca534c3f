"""freeze(), and the three runtimes that its copy is for."""

import subprocess
import sys

import pytest
import torch
from served import KINDS, any_ids, trained
from support import assert_close, assert_equal
from torch import nn
from torch.export import Dim

from emberkv.torch import Embedding, FlatBatch, Publisher, Replica, freeze

DTYPES = [None, torch.float16, torch.bfloat16, "int8", "int4"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_copy_answers_as_the_module_does(kind, device):
    module, batch, train = trained(kind, device)
    frozen = freeze(module)
    for samples in (0, 1, 50):
        arguments = batch(samples)
        expected = module(*arguments)
        torch.testing.assert_close(frozen(*arguments), expected, rtol=1e-3, atol=1e-5)
    train()
    torch.testing.assert_close(frozen(*arguments), expected, rtol=1e-3, atol=1e-5)


def test_every_id_of_a_large_table_is_found(device):
    ids = torch.cat([any_ids(device, 100_000), torch.arange(70_000, device=device)]).unique()
    module = Embedding.from_pretrained(ids, torch.randn(len(ids), 2, device=device))
    asked = torch.cat([ids, ids + 1])
    assert_equal(freeze(module)(asked), module(asked))


def test_an_empty_table_gives_initial_values_or_zeros(device):
    module, ids = Embedding(9, 3, device=device).eval(), any_ids(device, 20)
    assert_equal(freeze(module, "int4")(ids), module(ids))
    assert freeze(module, zeros_for_unseen=True)(ids).count_nonzero() == 0


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("zeros", [False, True])
def test_it_keeps_rows_as_a_replica_does(dtype, zeros, device, tmp_path):
    module, batch, _ = trained("listed", device)
    module.save(tmp_path)
    replica = Replica(tmp_path, dtype, device=device, zeros_for_unseen=zeros)
    arguments = batch(30)
    frozen = freeze(module, dtype, zeros_for_unseen=zeros)
    torch.testing.assert_close(frozen(*arguments), replica(*arguments), rtol=1e-3, atol=1e-5)


def test_four_bits_are_fbgemms():
    rows = torch.randn(500, 16)
    packed = torch.ops.quantized.embedding_bag_4bit_prepack(rows)
    expected = torch.ops.quantized.embedding_bag_4bit_unpack(packed)
    assert_close(freeze(Embedding.from_pretrained(rows), "int4")(torch.arange(500)), expected)


@pytest.mark.parametrize("offsets", [[1, 2], [0, 3, 2], [0, 9], [0, -1]])
def test_bad_offsets_give_nan(offsets):
    frozen = freeze(trained("weighted", "cpu")[0])
    assert frozen(torch.arange(4), torch.tensor(offsets)).isnan().all()


def test_what_cannot_be_frozen_raises():
    module = Embedding.from_pretrained(torch.full((2, 2), 1e9))
    for dtype in (torch.float16, "int8"):
        with pytest.raises(ValueError, match=r"too large.*bfloat16"):
            freeze(module, dtype)
    with pytest.raises(ValueError, match="dtype must be one of"):
        freeze(module, torch.float64)


def test_its_state_dict_is_whole():
    first, second = (freeze(Embedding.from_pretrained(torch.randn(1, 2))) for _ in range(2))
    first.load_state_dict(second.state_dict())
    assert_equal(first(torch.arange(3)), second(torch.arange(3)))


def test_a_subclasss_forward_is_not_dropped(tmp_path):
    class Scaled(Embedding):
        def forward(self, ids):
            return 8 * super().forward(ids)

    Scaled(9, 2).save(tmp_path)
    for make in (lambda: freeze(Scaled(9, 2)), lambda: Replica(tmp_path)):
        with pytest.raises(TypeError, match="Scaled has its own forward"):
            make()


def test_a_forward_that_was_assigned_is_not_dropped():
    module = Embedding(9, 2)
    module.forward = lambda ids, forward=module.forward: 8 * forward(ids)
    with pytest.raises(TypeError, match="has its own forward"):
        freeze(module)


class Model(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.rows, self.bags = trained("rows", device)[0], trained("flat", device)[0]
        self.same_rows = self.rows
        self.bags.register_forward_hook(lambda _, __, output: output * 2)
        self.top = nn.Linear(self.rows.embedding_dim + 13, 2, device=device)

    def forward(self, pairs, ids, offsets):
        bags = self.bags(FlatBatch(ids, offsets, features=["seen", "friend"]))
        return self.top(torch.cat([self.same_rows(pairs).sum(1), bags], 1))


def arguments_for(device, samples):
    return any_ids(device, samples, 2), *KINDS["with_end"][1](device, 2 * samples)


def exported(frozen, device):
    batch = Dim("batch", max=2**20)
    shapes = [{0: batch}, {0: Dim.DYNAMIC}, {0: 2 * batch + 1}]
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):  # For a batch of one.
        return torch.export.export(frozen, arguments_for(device, 5), dynamic_shapes=shapes)


def test_the_model_is_left_as_it_was(tmp_path):
    model = Model("cpu").train()
    model.publisher = Publisher(model.bags, tmp_path)
    model.publisher.publish()
    frozen = freeze(torch.compile(model))
    assert (model.training, model.top.weight.requires_grad, frozen.training) == (True, True, False)
    assert frozen.rows is frozen.same_rows
    assert frozen.double()(*arguments_for("cpu", 2)).dtype == torch.float64


@pytest.mark.parametrize("strict", [False, True])
def test_exporting_the_live_model_names_the_way_out(strict):
    with pytest.raises(RuntimeError, match=r"emberkv\.torch\.freeze"):
        torch.export.export(Model("cpu"), arguments_for("cpu", 5), strict=strict)


_ELSEWHERE = """
import sys
sys.modules["emberkv"] = None
import torch
program = {}
for arguments, expected in torch.load("cases.pt"):
    torch.testing.assert_close(program(*arguments), expected, rtol=1e-3, atol=2e-3)
"""


@pytest.mark.parametrize(
    ("runtime", "dtype"), [("export", None), ("export", "int8"), ("inductor", "int4")]
)
def test_the_program_runs_without_emberkv(runtime, dtype, device, tmp_path):
    model = Model(device).eval()
    frozen = freeze(model, dtype)
    reference = model if dtype is None else frozen
    batches = [arguments_for(device, samples) for samples in (1, 2, 40)]
    pairs, ids, offsets = batches[1]
    batches.append((torch.full_like(pairs, 2), torch.zeros_like(ids), offsets))  # None is unseen.
    torch.save([(each, reference(*each).detach()) for each in batches], tmp_path / "cases.pt")
    if runtime == "export":
        torch.export.save(exported(frozen, device), tmp_path / "model.pt2")
        load = "torch.export.load('model.pt2').module()"
    else:
        path = str(tmp_path / "model.pt2")
        torch._inductor.aoti_compile_and_package(exported(frozen, device), package_path=path)
        load = "torch._inductor.aoti_load_package('model.pt2')"
    subprocess.run([sys.executable, "-c", _ELSEWHERE.format(load)], cwd=tmp_path, check=True)


@pytest.mark.parametrize("dtype", [None, "int4"])
def test_onnx_runtime_runs_it(dtype, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    frozen = freeze(Model("cpu"), dtype)
    torch.onnx.export(exported(frozen, "cpu"), (), tmp_path / "model.onnx", dynamo=True)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for samples in (1, 2, 40):
        arguments = arguments_for("cpu", samples)
        feeds = {n.name: a.numpy() for n, a in zip(session.get_inputs(), arguments, strict=True)}
        [output] = session.run(None, feeds)
        torch.testing.assert_close(
            torch.from_numpy(output), frozen(*arguments), rtol=1e-3, atol=1e-3
        )
