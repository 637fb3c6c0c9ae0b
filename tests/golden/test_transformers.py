from transformers import Trainer, TrainerCallback, TrainingArguments

from steptally.adapters.transformers import Tally
from support.readers import Logged
from support.timed_model import Texts, TimedModel, own_work


class OwnWork(TrainerCallback):
    def __init__(self, time, tally):
        self.time, self.tally = time, tally

    def on_step_begin(self, args, state, control, **_):
        own_work(self.tally, self.time, state.global_step + 1)

    def on_save(self, args, state, control, **_):
        self.time.sleep(3)


def train(time, checkpoint=None):
    model, logged = TimedModel(time), Logged()
    tally = Tally(epochs=2.3, out="run", loggers=logged, peak_tflops=1e-6, gradient_norm=True)
    arguments = TrainingArguments(
        "out",
        use_cpu=True,
        disable_tqdm=True,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        logging_steps=20,
        eval_strategy="steps",
        eval_steps=30,
        save_steps=33,
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=Texts(time, 121),
        eval_dataset=Texts(time, 6),
        optimizers=(model.optimizer(), None),
        callbacks=[tally, OwnWork(time, tally)],
    )
    trainer.train(checkpoint)
    history = [
        (entry["step"], ours)
        for entry in trainer.state.log_history
        if (ours := {name: x for name, x in entry.items() if name.startswith("tally/")})
    ]
    return tally.summary(), logged.calls + history


def test_a_run_and_its_resume(virtual_time, assert_golden):
    assert_golden("transformers", train(virtual_time), train(virtual_time, "out/checkpoint-66"))
