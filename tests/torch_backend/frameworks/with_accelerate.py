import torch
from accelerate import Accelerator
from problem import DATA, Model, report

accelerator, model = Accelerator(cpu=True), Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = torch.utils.data.DataLoader(DATA, batch_size=4, shuffle=True)
wrapped, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for batch in loader:
    optimizer.zero_grad()
    accelerator.backward(wrapped(**batch)["loss"])
    optimizer.step()
report(model, ranks=accelerator.gather(torch.tensor([accelerator.process_index])).tolist())
