"""Only a step writes: forwards, eval(), freezing, and code that mistakes the parameter."""

import copy

import pytest
import torch
from archives import state_of
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from twinning import (
    DIM,
    IDS,
    SPREAD,
    adagrad,
    assert_alike,
    assert_rows_are,
    assert_twins,
    batches,
    is_ours,
    make_ours,
    make_twins,
    one_batch,
    rows_of,
    sgd,
    train,
)

import emberkv
from emberkv.torch import EmbeddingBagCollection, FlatBatch, TableConfig


@pytest.mark.parametrize("policy", ["lru", "lfu"])
@pytest.mark.parametrize("backward", [False, True])
def test_nothing_changes_before_the_step(device, policy, backward):
    model = make_ours(device, policy=policy, admit_after=2)
    train(model, optimizer := adagrad(model), every_row=True)
    before = state_of(model.table)
    for ids in (one_batch(model), torch.arange(100, 30_100, device=device).view(-1, 3)):
        loss = model(ids)
        if backward:
            loss.backward()
    torch.testing.assert_close(state_of(model.table), before, rtol=0, atol=0)
    optimizer.zero_grad()


def test_an_id_is_not_evicted_between_its_forward_and_its_update(device):
    def loop(model):
        train(model, optimizer := adagrad(model), every_row=True)
        optimizer.zero_grad()
        loss = model(one_batch(model))
        if is_ours(model):
            model(torch.arange(100, 400, device=device).view(-1, 3))
        loss.backward()
        optimizer.step()

    assert_twins(loop, device)


def test_rows_that_exist_train_in_eval(device):
    def loop(model):
        train(model, optimizer := adagrad(model), count=1, every_row=True)
        before = rows_of(model)
        train(model.eval(), optimizer)
        assert not torch.equal(rows_of(model), before)

    assert_twins(loop, device)


def test_eval_inserts_nothing(device):
    model = make_ours(device).eval()
    rows = rows_of(model)
    train(model, adagrad(model))
    assert len(model.table.table) == 0
    assert_rows_are(model, rows)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_validation_between_a_backward_and_its_step(device, context):
    def validate(model):
        with context():
            loss = model.eval()(one_batch(model) // 2).item()
        model.train()
        return loss

    assert_twins(lambda model: train(model, adagrad(model), validate), device)


FREEZINGS = {
    "module": lambda model, learns: model.table.requires_grad_(learns),
    "parent": lambda model, learns: model.requires_grad_(learns).head.requires_grad_(),
    "parameter": lambda model, learns: setattr(next(model.parameters()), "requires_grad", learns),
}


@pytest.mark.parametrize("way", FREEZINGS)
def test_freezing_and_thawing(device, way):
    def loop(model, thaws):
        optimizer = adagrad(model)
        FREEZINGS[way](model, False)
        train(model, optimizer)
        FREEZINGS[way](model, thaws)
        train(model, optimizer)

    assert_twins(lambda model: loop(model, True), device)
    assert len(assert_twins(lambda model: loop(model, False), device, moves=False).table.table) == 0


@pytest.mark.parametrize("frozen", [None, "item"])
@pytest.mark.parametrize("flat", [False, True])
def test_a_collection_of_which_one_table_may_be_frozen(device, flat, frozen):
    tables = {name: TableConfig(IDS, DIM, initializer=SPREAD) for name in ("user", "item")}
    features = {"user": "user", "item": "item", "history": "item"}
    ours = EmbeddingBagCollection(tables, features, device=device)

    def rows():
        with torch.no_grad():
            return ours(dict.fromkeys(tables, torch.arange(IDS, device=device)[:, None]))

    theirs = nn.ModuleDict(
        {name: nn.EmbeddingBag.from_pretrained(its, name == frozen) for name, its in rows().items()}
    )
    if frozen:
        ours.requires_grad_(False, table=frozen)
    optimizers = {module: adagrad(module) for module in (ours, theirs)}
    for ids in torch.randint(IDS, (5, 3, 8, 2)).to(device):
        inputs = dict(zip(features, ids, strict=True))
        outputs = {
            ours: ours(FlatBatch(ids)) if flat else torch.cat([*ours(inputs).values()], 1),
            theirs: torch.cat([theirs[features[name]](its) for name, its in inputs.items()], 1),
        }
        norms = []
        for module, output in outputs.items():
            module.zero_grad()
            output.cumsum(1).sin().sum().backward()
            norms.append(nn.utils.clip_grad_norm_(module.parameters(), 1))
            optimizers[module].step()
        torch.testing.assert_close(*norms)
    torch.testing.assert_close(rows(), {name: each.weight for name, each in theirs.items()})
    assert (len(ours.tables["item"]) == 0) == (frozen == "item")


@pytest.mark.parametrize("ema", [False, True])
@pytest.mark.parametrize("steps_first", [0, 3])
def test_averaged_weights_raise(device, ema, steps_first):
    model = make_ours(device)
    train(model, optimizer := sgd(model), count=steps_first)
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9) if ema else None)

    def average_and_use():
        for _ in range(3):
            train(model, optimizer)
            averaged.update_parameters(model)
        averaged(one_batch(model))

    with pytest.raises(RuntimeError, match=r"weight averaging.*load_state_dict"):
        average_and_use()


@pytest.mark.parametrize("steps_first", [1, 40])
@pytest.mark.parametrize("then", ["forward", "save"])
def test_weights_that_are_put_back_from_earlier_steps_raise(device, steps_first, then):
    model = make_ours(device)
    train(model, optimizer := sgd(model), count=steps_first)
    earlier = [each.detach().clone() for each in model.parameters()]
    train(model, optimizer, count=16)

    def put_back_and_use():
        for parameter, value in zip(model.parameters(), earlier, strict=True):
            parameter.detach().copy_(value)
        model(one_batch(model)) if then == "forward" else model.state_dict()

    with pytest.raises(RuntimeError, match=r"weight averaging.*load_state_dict"):
        put_back_and_use()


def test_a_state_that_is_changed_in_place_raises(device):
    model = make_ours(device)
    train(model, sgd(model))
    state = model.state_dict()
    for tensor in filter(torch.is_floating_point, state.values()):
        tensor.mul_(0.5)
    with pytest.raises(RuntimeError, match=r"state_dict\(\) in place.*export"):
        rows_of(model)
    with pytest.raises(RuntimeError, match=r"averaged or changed.*export"):
        model.load_state_dict(state)


def test_an_average_of_states_is_refused_and_a_cast_of_one_loads(device):
    def on_floats(function):
        return {k: function(k, v) if v.is_floating_point() else v for k, v in last.items()}

    model, states = make_ours(device), []
    for _ in range(2):
        train(model, sgd(model))
        states.append(copy.deepcopy(model.state_dict()))
    first, last = states
    with pytest.raises(RuntimeError, match=r"averaged or changed.*export"):
        model.load_state_dict(on_floats(lambda name, value: (first[name] + value) / 2))
    expected = rows_of(model)
    for dtype in (torch.float16, torch.bfloat16):
        fresh = make_ours(device)
        fresh.load_state_dict(on_floats(lambda name, value, dtype=dtype: value.to(dtype)))
        assert torch.equal(rows_of(fresh), expected)


def test_decay_for_the_matrices_alone_reaches_the_rows(device):
    def loop(model):
        matrices = [each for each in model.parameters() if each.dim() >= 2]
        others = [each for each in model.parameters() if each.dim() < 2]
        groups = [{"params": matrices, "weight_decay": 0.2}, {"params": others}]
        train(model, torch.optim.SGD(groups, lr=0.1), every_row=True)

    assert_twins(loop, device)


def test_a_model_in_float64_trains(device):
    assert_twins(lambda model: train(model.double(), sgd(model)), device)


@pytest.mark.parametrize("mode", [None, "sum"])
def test_the_twins_state_dict_loads(device, mode):
    ours, theirs = make_twins(device, mode)
    train(theirs, sgd(theirs))
    ours.load_state_dict(theirs.state_dict())
    assert_alike(ours, theirs, tolerance=0)
    assert ours.table.num_embeddings == len(ours.table.table) == IDS

    small = make_ours(device, mode, capacity=IDS - 1)
    with pytest.raises(RuntimeError, match=f"table.weight .* the table holds {IDS - 1} rows"):
        small.load_state_dict(theirs.state_dict(), strict=False)


@pytest.mark.parametrize(
    "write", [nn.init.zeros_, nn.init.xavier_normal_, lambda p: p.data.uniform_()]
)
def test_initializing_the_parameter_raises(device, write):
    model = make_ours(device)
    for parameter in [each for each in model.parameters() if each.dim() > 1]:
        write(parameter)

    def use():
        for _ in range(2):  # A GPU tells of a write through .data one call later.
            model(one_batch(model)).item()

    with pytest.raises(RuntimeError, match="initializer="):
        use()


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize(
    "penalty", [lambda p: p.square().sum(), lambda p: p.abs().sum(), torch.norm], ids=[*"21n"]
)
def test_a_penalty_over_parameters_raises(device, penalty, set_to_none):
    def loop(model):
        train(model, optimizer := sgd(model), count=1)
        for ids in batches(model):
            optimizer.zero_grad(set_to_none)
            loss = model(ids) + 1e-6 * sum(map(penalty, model.parameters()))
            loss.item()
            loss.backward()
            optimizer.step()

    with pytest.raises(RuntimeError, match=r"a penalty over parameters\(\).*weight_decay"):
        loop(make_ours(device))


def test_there_is_no_weight_to_read_set_or_tie(device):
    model = make_ours(device)
    with pytest.raises(AttributeError, match="from_pretrained"):
        model.table.weight = nn.Parameter(torch.zeros(IDS, DIM))
    with pytest.raises(AttributeError, match=r"table\.find"):
        model.head.weight = model.table.weight


def test_a_deep_copy_trains_by_itself(device):
    def loop(model):
        train(model, optimizer := sgd(model))
        optimizer.zero_grad()
        model(one_batch(model)).backward()
        other = copy.deepcopy(model)
        train(other, sgd(other), count=3)
        optimizer.step()
        return rows_of(other)

    assert_twins(loop, device)


def test_without_accumulation_backward_updates_at_once(device):
    ours, theirs = make_twins(device, accumulate=False, optimizer=emberkv.Adagrad(lr=0.1))
    optimizer = torch.optim.Adagrad(theirs.table.parameters(), lr=0.1)
    train(theirs, optimizer, count=120)
    for ids in batches(ours, 120):
        ours(ids).backward()
    assert_alike(ours, theirs)


def test_without_accumulation_forward_inserts_and_a_step_adds_nothing(device):
    model = make_ours(device, accumulate=False)
    optimizer, ids = sgd(model, momentum=0.9), one_batch(model)
    loss = model(ids)
    assert len(model.table.table) == len(ids.unique())
    loss.backward()
    rows = rows_of(model)
    optimizer.step()
    model.table.optimizer.step()
    assert_rows_are(model, rows)


def test_the_mode_belongs_to_the_program(device, tmp_path):
    make_ours(device, accumulate=False).table.save(tmp_path)
    assert emberkv.torch.Embedding.load(tmp_path, device=device).accumulate
    assert not emberkv.torch.Embedding.load(tmp_path, device=device, accumulate=False).accumulate
