"""Lightning, Accelerate and the Hugging Face Trainer, with nothing changed but the table."""

import os
import tempfile
from unittest import mock

import pytest
import torch
from twinning import adagrad, assert_twins, batches, sgd

lightning = pytest.importorskip("lightning")
accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def _fresh_accelerator():
    """It keeps its device and precision for the whole process, partly in the environment."""
    with mock.patch.dict(os.environ):
        yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def tolerance_at(precision):
    return 2e-5 if precision in ("32-true", "no") else 1e-3


def data_for(model, count=14):
    """Batches on the CPU, each of which names every row."""
    return [ids.cpu() for ids in batches(model, count, every_row=True)]


class Lit(lightning.LightningModule):
    def __init__(self, model, make):
        super().__init__()
        self.model = model
        self.make = make

    def training_step(self, ids):
        return self.model(ids)

    def validation_step(self, ids):
        return self.model(ids // 2)

    def configure_optimizers(self):
        optimizer = self.make(self)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=6)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def adamw(model, **options):
    return torch.optim.AdamW(model.parameters(), lr=0.02, eps=0.01, **options)


def lightning_trainer(device, **options):
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    return lightning.Trainer(accelerator=device, devices=1, **quiet, **options)


def fit(trainer, model, make, **options):
    loaders = [torch.utils.data.DataLoader(data_for(model, n), batch_size=None) for n in (14, 2)]
    trainer.fit(Lit(model, make), *loaders, **options)


@pytest.mark.parametrize("clipping", ["norm", "value"])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("make", [adagrad, adamw])
def test_lightning(device, make, precision, clipping):
    def loop(model):
        options = {"precision": precision}
        if precision == "16-mixed":  # On a CPU it would choose bfloat16, and no scaler.
            plugin = lightning.pytorch.plugins.MixedPrecision
            options = {"plugins": plugin(precision, device, torch.amp.GradScaler(device))}
        trainer = lightning_trainer(
            device,
            max_epochs=2,
            accumulate_grad_batches=3,
            gradient_clip_val=0.02 if clipping == "value" else 0.2,
            gradient_clip_algorithm=clipping,
            **options,
        )
        fit(trainer, model, make)

    assert_twins(loop, device, tolerance=tolerance_at(precision))


def test_lightning_moves_the_model_and_resumes(device, tmp_path):
    def loop(model):
        fit(first := lightning_trainer(device, max_epochs=1), model, adamw)
        first.save_checkpoint(tmp_path / "first.ckpt")
        fit(lightning_trainer(device, max_epochs=1), model, adamw)  # The resumed run forgets this.
        fit(
            lightning_trainer(device, max_epochs=2), model, adamw, ckpt_path=tmp_path / "first.ckpt"
        )

    assert_twins(loop, "cpu")


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
@pytest.mark.parametrize("make", [adagrad, adamw, lambda model: sgd(model, fused=True)])
def test_accelerate(device, make, precision):
    def loop(model):
        accelerator = accelerate.Accelerator(
            cpu=device == "cpu", mixed_precision=precision, gradient_accumulation_steps=3
        )
        optimizer, norms = make(model), []
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.5)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        for ids in batches(model, 29, every_row=True):
            with accelerator.accumulate(model):
                accelerator.backward(model(ids))
                if accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.2))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        return [norm.nan_to_num(-1, -1) for norm in norms]

    assert_twins(loop, device, tolerance=tolerance_at(precision))


def test_accelerate_resumes(device):
    def loop(model):
        accelerator = accelerate.Accelerator(cpu=device == "cpu")
        model, optimizer = accelerator.prepare(model, adamw(model))

        def run():
            for ids in batches(model, every_row=True):
                accelerator.backward(model(ids))
                optimizer.step()
                optimizer.zero_grad()

        with tempfile.TemporaryDirectory() as folder:
            run()
            accelerator.save_state(folder)
            run()
            accelerator.load_state(folder)
            run()

    assert_twins(loop, device)


class WithLoss(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return {"loss": self.model(ids)}


def hugging_face_trainer(model, device, folder, **options):
    arguments = transformers.TrainingArguments(
        str(folder),
        use_cpu=device == "cpu",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=3,
        num_train_epochs=2,
        learning_rate=0.05,
        warmup_steps=2,
        weight_decay=0.1,
        adam_epsilon=0.01,
        max_grad_norm=0.2,
        logging_steps=1,
        save_steps=4,
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
        **options,
    )
    return transformers.Trainer(
        WithLoss(model), arguments, lambda one: {"ids": one[0]}, train_dataset=data_for(model)
    )


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
@pytest.mark.parametrize("optimizer", ["adamw_torch", "adamw_torch_fused", "sgd"])
def test_the_hugging_face_trainer(device, optimizer, precision, tmp_path):
    if (device, precision) == ("cpu", "fp16"):
        pytest.skip("the Trainer has float16 only on a GPU")
    options = {"optim": optimizer} | ({} if precision == "no" else {precision: True})

    def loop(model):
        trainer = hugging_face_trainer(model, device, tmp_path, save_strategy="no", **options)
        trainer.train()
        norms = [each["grad_norm"] for each in trainer.state.log_history if "grad_norm" in each]
        assert len(norms) == 10
        return torch.tensor(norms).nan_to_num(-1, -1)

    assert_twins(loop, device, tolerance=tolerance_at(precision))


def test_the_hugging_face_trainer_resumes(device, tmp_path):
    def loop(model):
        folder = tempfile.mkdtemp(dir=tmp_path)
        hugging_face_trainer(model, device, folder).train()
        hugging_face_trainer(model, device, folder).train(f"{folder}/checkpoint-4")

    assert_twins(loop, device)
