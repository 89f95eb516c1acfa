import os

import lightning
import torch
from problem import DATA, Model, report


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def training_step(self, batch):
        loss = self.model(**batch)["loss"]
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


devices = int(os.environ["LOCAL_WORLD_SIZE"])
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=devices,
    num_nodes=int(os.environ["WORLD_SIZE"]) // devices,
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
module = Module()
trainer.fit(module, torch.utils.data.DataLoader(DATA, batch_size=4))
mean = trainer.strategy.reduce(torch.tensor(3 + trainer.global_rank), reduce_op="mean")
report(module.model, mean=mean.item())
