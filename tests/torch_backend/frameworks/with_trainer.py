from problem import DATA, Model, report
from transformers import Trainer, TrainingArguments

arguments = TrainingArguments(
    "output",
    use_cpu=True,
    per_device_train_batch_size=4,
    learning_rate=0.05,
    num_train_epochs=2,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
model = Model()
trainer = Trainer(model, arguments, train_dataset=DATA)
trainer.train()
report(model, steps=trainer.state.global_step)
