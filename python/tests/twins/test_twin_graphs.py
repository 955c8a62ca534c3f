"""In CUDA graphs our module trains as its twin does without them."""

import math

import pytest
import torch
from torch import optim
from torch.nn.utils import clip_grad_norm_
from twinning import (
    adagrad,
    assert_twins,
    batches,
    is_ours,
    make_ours,
    one_batch,
    run_program,
    sgd,
    train,
)

WARM_UPS = 3
CAPTURE_ALL = r"without its step.*Capture the optimizer's step\(\) in the same graph"


def warm_up(step):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(WARM_UPS):
            step()
    torch.cuda.current_stream().wait_stream(side)


def replayable(model, step):
    """Warms `step` up, and captures it if the model is ours."""
    warm_up(step)
    if not is_ours(model):
        return step
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("mode", [None, "mean"])
def test_a_captured_step_meets_new_ids(gpu, mode, micro_batches):
    def loop(model):
        optimizer, buffer = sgd(model), one_batch(model) // 8

        def step():
            optimizer.zero_grad()
            for part in buffer.tensor_split(micro_batches):
                (model(part) / micro_batches).backward()
            optimizer.step()

        replay = replayable(model, step)
        for ids in batches(model):
            buffer.copy_(ids)
            replay()
        train(model, optimizer)
        replay()

    assert_twins(loop, gpu, mode=mode)


@pytest.mark.parametrize("clips", [False, True], ids=["", "clips"])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_captured_step_with_a_scaler_and_a_scheduled_rate(gpu, set_to_none, clips):
    def loop(model):
        lr = torch.tensor(0.03, device=gpu)
        optimizer = optim.AdamW(model.parameters(), lr, eps=0.01, fused=True, capturable=True)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        scaler = torch.amp.GradScaler(gpu, growth_interval=2)
        buffer = next(batches(model, every_row=True))
        spike, norm = torch.ones((), device=gpu), torch.zeros((), device=gpu)

        def step():
            optimizer.zero_grad(set_to_none)
            scaler.scale(model(buffer) * spike).backward()
            if clips:
                scaler.unscale_(optimizer)
                norm.copy_(clip_grad_norm_(model.parameters(), 0.1))
            scaler.step(optimizer)
            scaler.update()

        replay, seen = replayable(model, step), []
        for number, ids in enumerate(batches(model, 8, every_row=True)):
            buffer.copy_(ids)
            spike.fill_(math.inf if number in (2, 5) else 1)
            replay()
            scheduler.step()
            seen += [norm.nan_to_num(-1, -1), scaler.get_scale()]
        return seen

    assert_twins(loop, gpu)


def test_the_compilers_graphs_with_accumulation(gpu):
    def loop(model):
        forward = torch.compile(model, mode="reduce-overhead", disable=not is_ours(model))
        optimizer, norms = adagrad(model), []
        for parameter in model.head.parameters():  # Or .grad would lie in the graphs' memory.
            parameter.grad = torch.zeros_like(parameter)
        for micro_batches in (1, 1, 1, 1, 3, 3, 12, 1):
            for ids in batches(model, micro_batches):
                torch.compiler.cudagraph_mark_step_begin()
                forward(ids).backward()
            norms.append(clip_grad_norm_(model.parameters(), 0.5))
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        return norms

    torch.compiler.reset()
    assert_twins(loop, gpu)


def test_a_backward_that_is_captured_without_its_step_raises(gpu):
    model = make_ours(gpu)
    optimizer, ids = sgd(model), one_batch(model)
    warm_up(lambda: train(model, optimizer, count=1))
    optimizer.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        model(ids).backward()
    graph.replay()
    with pytest.raises(RuntimeError, match=CAPTURE_ALL):
        optimizer.step()


def test_a_graphed_callable_that_holds_the_module_raises(gpu):
    model = make_ours(gpu)
    optimizer = sgd(model)
    graphed = torch.cuda.make_graphed_callables(model, (one_batch(model),))
    with pytest.raises(RuntimeError, match=CAPTURE_ALL):
        train(graphed, optimizer)


def test_a_graphed_callable_behind_the_module_trains_it(gpu):
    def loop(model):
        if is_ours(model):
            rows = torch.ones(8, model.head.in_features, device=gpu, requires_grad=True)
            torch.cuda.make_graphed_callables(model.head, (rows,))
        for parameter in model.head.parameters():  # Or .grad would lie in the graph's memory.
            parameter.grad = torch.zeros_like(parameter)
        optimizer = adagrad(model)
        for micro_batches in (1, 1, 1, 1, 3, 3):
            for ids in batches(model, micro_batches):
                model.head(model.table(ids)).sin().mean().backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    assert_twins(loop, gpu, mode="sum")


@pytest.mark.parametrize("ending", ["kept = run()", "run()"])
def test_bad_offsets_in_the_last_batch_fail_the_job(gpu, ending):
    ended = run_program(f"""
        import torch, emberkv

        def run():
            bag = emberkv.torch.EmbeddingBag(10, 4, device="{gpu}")
            ids, offsets = torch.arange(4, device="{gpu}"), torch.tensor([0, 9], device="{gpu}")
            with torch.no_grad():
                print(bag(ids, offsets).isnan().any().item())
            return bag

        {ending}
    """)
    assert ended.stdout.strip() == "True"
    assert "ValueError" in ended.stderr
    assert "offsets" in ended.stderr
    assert ended.returncode == 1
