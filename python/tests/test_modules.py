"""What PyTorch users expect of any module."""

import gc
import weakref

import pytest
import torch
from support import (
    DIM,
    assert_close,
    assert_equal,
    loss_of,
    make_bag,
    make_embedding,
    random_bags,
    random_ids,
    reference_for,
    rows_of,
    step_on,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import emberkv
from emberkv.torch import EmbeddingBagCollection, TableConfig


def test_only_training_inserts_and_absent_ids_read_their_initial_value(device, accumulate):
    model = nn.Sequential(make_embedding(device, accumulate=accumulate))
    ids = torch.tensor([3, -(2**60)], device=device)
    with torch.no_grad():
        outputs = [model(ids)]
    with torch.inference_mode():
        outputs.append(model(ids))
    outputs.append(model.eval()(ids))
    outputs.append(model.train().requires_grad_(False)(ids))
    assert len(model[0].table) == 0
    assert [output.requires_grad for output in outputs] == [False, False, accumulate, False]

    trained = model.requires_grad_()(ids)
    assert len(model[0].table) == (0 if accumulate else 2)
    step_on(model[0], trained.sum())
    assert len(model[0].table) == 2
    assert_equal(outputs, [trained] * 4)


def test_default_seeds_differ_and_follow_manual_seed(device):
    torch.manual_seed(5)
    first, second = make_embedding(device), make_embedding(device)
    torch.manual_seed(5)
    assert_equal(rows_of(make_embedding(device)), rows_of(first))
    assert (rows_of(first) != rows_of(second)).all()


def test_the_table_holds_the_embeddings(device, accumulate):
    module = make_embedding(device, accumulate=accumulate)
    ids, rows = torch.tensor([9], device=device), torch.randn(1, DIM, device=device)
    module.table.insert_or_assign(ids, rows)
    step_on(module, module(ids).sum())
    assert_close(module.table.find(ids)[0], rows - 0.1)


def test_an_id_is_admitted_once_seen_often_enough(device, accumulate):
    module = make_embedding(device, admit_after=3, accumulate=accumulate)
    sizes = []
    for _ in range(3):
        step_on(module, module(torch.tensor([7], device=device)).sum())
        sizes.append(len(module.table))
    assert sizes == [0, 0, 1]


def test_custom_scores_choose_who_stays(device, accumulate):
    module = emberkv.torch.Embedding(2, DIM, policy="custom", device=device, accumulate=accumulate)
    ids = torch.tensor([1, 2, 3], device=device)
    step_on(module, module(ids, scores=torch.tensor([5, 1, 9], device=device)).sum())
    assert module.table.contains(ids).tolist() == [True, False, True]
    assert module.eval()(ids).shape == (3, DIM)


def test_a_scheduler_sets_each_tables_rate(device, accumulate):
    tables = {
        name: TableConfig(4, 1, optimizer=emberkv.SGD(lr), initializer=emberkv.Constant(0))
        for name, lr in {"slow": 1.0, "fast": 8.0}.items()
    }
    collection = EmbeddingBagCollection(tables, device=device, accumulate=accumulate)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(collection.optimizer, gamma=0.5)
    inputs = dict.fromkeys(tables, torch.tensor([[1]], device=device))
    for _ in range(3):
        step_on(collection, sum(collection(inputs).values()))
        scheduler.step()
    assert [output.item() for output in collection(inputs).values()] == [-1.75, -14]


def test_accumulated_gradients_make_one_update(device):
    module = make_bag(device, optimizer=emberkv.Adagrad(lr=0.1))
    reference = reference_for(module, mode="sum")
    optimizer = torch.optim.Adagrad(reference.parameters(), lr=0.1)
    for _ in range(10):
        for batch in [random_bags(device) for _ in range(3)]:
            loss_of(module(*batch)).backward()
            loss_of(reference(*batch)).backward()
        assert_close(rows_of(module), reference.weight)
        for each in (module.optimizer, optimizer):
            each.step()
            each.zero_grad()
    assert_close(rows_of(module), reference.weight)


@pytest.mark.parametrize("owner", ["optimizer", "model"])
def test_zero_grad_discards_accumulated_gradients(device, owner):
    module = make_embedding(device)
    expected = rows_of(module)
    expected[2] -= 0.2
    one, two = torch.tensor([[1], [2]], device=device)
    module(one).sum().backward()
    (module.optimizer if owner == "optimizer" else nn.Sequential(module)).zero_grad()
    (module(two) + module(two)).sum().backward()
    module.optimizer.step()
    assert_close(rows_of(module), expected)


def test_a_dense_optimizer_and_clipping_leave_tables_alone_that_update_in_backward(device):
    module = make_embedding(device, accumulate=False)
    reference = reference_for(module)
    head = nn.Linear(DIM, 1, device=device)
    model = nn.Sequential(module, head)
    ids = random_ids(device, 8)
    head(reference(ids)).sum().backward()
    head_norm = nn.utils.clip_grad_norm_(head.parameters(), 1)

    dense = torch.optim.AdamW(model.parameters())
    dense.zero_grad()
    model(ids).sum().backward()
    assert_close(nn.utils.clip_grad_norm_(model.parameters(), 1), head_norm)
    for optimizer in (dense, module.optimizer):
        optimizer.step()
        optimizer.zero_grad()
    assert_close(rows_of(module), reference.weight - 0.1 * reference.weight.grad)


def test_a_table_with_its_own_rule_takes_only_the_step_and_the_clipping(device):
    module = make_embedding(device)
    reference = reference_for(module)
    head = nn.Linear(DIM, 1, device=device)
    model = nn.Sequential(module, head)
    ids = random_ids(device, 8)
    head(reference(ids)).sum().backward()
    norm = nn.utils.clip_grad_norm_([reference.weight, *head.parameters()], 1)

    dense = torch.optim.AdamW(model.parameters())
    dense.zero_grad()
    model(ids).sum().backward()
    assert_close(nn.utils.clip_grad_norm_(model.parameters(), 1), norm)
    for optimizer in (dense, module.optimizer):
        optimizer.step()
        assert_close(rows_of(module), reference.weight - 0.1 * reference.weight.grad)


@pytest.mark.parametrize("unscale_first", [False, True])
def test_a_grad_scaler_unscales_and_skips_overflows(device, unscale_first):
    module = make_embedding(device)
    expected = rows_of(module)
    expected[1] -= 0.1 * (2 * 3 + 2 * 5)
    scaler = torch.amp.GradScaler(device, init_scale=1024)
    for slope in (3, float("inf"), 5):
        for _ in range(2):
            scaler.scale(module(torch.tensor([1], device=device)).sum() * slope).backward()
        if unscale_first:
            scaler.unscale_(module.optimizer)
        scaler.step(module.optimizer)
        scaler.update()
    assert scaler.get_scale() == 512
    assert_close(rows_of(module), expected)


def test_a_grad_scaler_is_refused_without_accumulation(device):
    module = make_embedding(device, accumulate=False)
    scaler = torch.amp.GradScaler(device)
    scaler.scale(module(random_ids(device, 3)).sum()).backward()
    with pytest.raises(RuntimeError, match="accumulate=True"):
        scaler.step(module.optimizer)


def test_trains_under_autocast(device, accumulate):
    module = make_bag(device, accumulate=accumulate)
    reference = reference_for(module, mode="sum")
    head = nn.Linear(DIM, 2, device=device)
    batch, weights = random_bags(device), torch.rand(30, device=device).bfloat16()
    with torch.autocast(device, torch.bfloat16):
        output = module(*batch, weights)
        loss = head(output).sum() + head(reference(*batch, weights.float())).sum()
    step_on(module, loss)
    assert output.dtype == torch.float32
    assert_close(rows_of(module), reference.weight - 0.1 * reference.weight.grad)


def test_trains_once_under_activation_checkpointing(device, accumulate):
    module, twin = (make_embedding(device, seed=1, accumulate=accumulate) for _ in range(2))
    ids = random_ids(device, 8)
    step_on(module, checkpoint(lambda: loss_of(module(ids)), use_reentrant=False))
    step_on(twin, loss_of(twin(ids)))
    assert_equal(rows_of(module), rows_of(twin))


def test_casting_a_model_leaves_the_rows_as_they_are(device):
    module = make_embedding(device)
    expected = rows_of(module)
    expected[1] -= 0.1
    step_on(module, module.half()(torch.tensor([1], device=device)).sum())
    assert module.table.dtype == torch.float32
    assert_close(rows_of(module.float()), expected)


def test_a_module_is_freed_at_once_and_its_table_and_outputs_outlive_it(device, accumulate):
    gc.disable()
    try:
        module = make_embedding(device, accumulate=accumulate)
        step_on(module, module(torch.tensor([1], device=device)).sum())
        output, table = module(torch.tensor([1], device=device)), module.table
        engine = weakref.ref(module._engine)
        del module
        assert engine() is None
    finally:
        gc.enable()
    output.sum().backward()
    assert len(table) == 1


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("ids", [1, 2, 3], TypeError, "ids must be a tensor"),
        ("ids", torch.ones(3), TypeError, "ids must have an integer dtype"),
        ("ids", torch.ones(3, 1).long(), ValueError, "ids.* must have one dimension"),
        ("ids", torch.ones(3, device="meta").long(), ValueError, "ids is on meta"),
        ("offsets", None, ValueError, "offsets are needed"),
        ("offsets", torch.zeros(1), TypeError, "offsets must have an integer dtype"),
        ("offsets", torch.tensor([[0]]), ValueError, "offsets must have one dimension"),
        ("offsets", torch.tensor([1, 2]), ValueError, "offsets"),
        ("offsets", torch.tensor([0, 2, 1]), ValueError, "offsets"),
        ("offsets", torch.tensor([0, 4]), ValueError, "offsets"),
        ("offsets", torch.tensor([]).long(), ValueError, "offsets"),
        ("per_sample_weights", torch.ones(2), ValueError, "per_sample_weights must have shape"),
        ("per_sample_weights", torch.ones(3).long(), TypeError, "per_sample_weights must have"),
        ("scores", torch.ones(3).long(), ValueError, "scores are only for policy='custom'"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(
    device, accumulate, name, value, error, message
):
    module = make_bag(device, check_offsets=True, accumulate=accumulate)
    if isinstance(value, torch.Tensor) and not value.is_meta:
        value = value.to(device)
    good = {"ids": torch.tensor([1, 2, 3]).to(device), "offsets": torch.tensor([0]).to(device)}
    with pytest.raises(error, match=message):
        module(**(good | {name: value}))
    assert len(module.table) == 0


@pytest.mark.parametrize(
    "option",
    [
        {"mode": "max"},
        {"padding_idx": 0.5},
        {"padding_idx": 2**63},
        {"output_dtype": torch.int32},
        {"max_norm": 1.0},
        {"scale_grad_by_freq": True},
        {"dtype": torch.float64},
        {"optimizer": torch.optim.SGD},
        {"admit_after": 0},
        {"seed": -1},
    ],
)
def test_an_option_that_is_not_supported_is_named(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        make_bag("cpu", **option)


def test_a_collection_names_the_feature_at_fault():
    collection = EmbeddingBagCollection({"user": TableConfig(4, 2)})
    ids = torch.tensor([[1]])
    with pytest.raises(ValueError, match="must be one of 'user', not 'item'"):
        collection({"item": ids})
    with pytest.raises(ValueError, match="feature 'user': per_sample_weights need mode='sum'"):
        collection({"user": (ids, None, torch.ones(1, 1))})


def test_trains_inside_distributed_data_parallel(device, accumulate):
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        embedding = emberkv.torch.Embedding(9, 2, device=device, accumulate=accumulate)
        model = torch.nn.Sequential(embedding, torch.nn.Linear(2, 1, device=device))
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        ids = torch.tensor([5], device=device)
        seen = []
        for _ in range(3):
            loss = wrapped(ids).sum()
            step_on(embedding, loss)
            seen.append(loss.item())
        assert seen[0] > seen[1] > seen[2]
    finally:
        torch.distributed.destroy_process_group()


def test_an_output_that_the_loss_ignores_trains_nothing(device, accumulate):
    config = emberkv.torch.TableConfig(9, 2, optimizer=emberkv.SGD(lr=0.1, weight_decay=1))
    module = EmbeddingBagCollection(
        {"a": config, "b": config}, device=device, accumulate=accumulate
    )
    inputs = dict.fromkeys("ab", torch.tensor([[5]], device=device))
    before = module(inputs)
    step_on(module, before["a"].sum())
    after = module(inputs)
    assert not torch.equal(after["a"], before["a"])
    assert torch.equal(after["b"], before["b"])


def test_saved_tensors_may_be_moved_elsewhere(device, accumulate):
    module = emberkv.torch.Embedding(
        9,
        1,
        optimizer=emberkv.SGD(lr=1),
        initializer=emberkv.Constant(0),
        device=device,
        accumulate=accumulate,
    )
    ids = torch.tensor([5], device=device)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        losses = [module(ids).sum() for _ in range(20)]
    step_on(module, sum(losses))
    assert module(ids).item() == -20


@pytest.mark.filterwarnings("ignore")
def test_jit_tracing_is_refused():
    with pytest.raises(RuntimeError, match="cannot record"):
        torch.jit.trace(emberkv.torch.Embedding(9, 1), torch.tensor([5]))
