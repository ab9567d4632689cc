"""Fine-tunes distilgpt2 on Python's built-in help texts, with the Hugging Face Trainer."""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from autopilot.integrations.transformers import AutopilotCallback

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--config", help="a policy file; without one, the default policies")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model)

lines = dict.fromkeys("\n".join(topics.values()).splitlines(keepends=True))  # topics overlap
tokens = torch.tensor(tokenizer("".join(lines), verbose=False).input_ids)
blocks = [{"input_ids": block, "labels": block} for block in tokens.unfold(0, 64, 64)]

trainer = Trainer(
    model,
    TrainingArguments(
        "trainer-output",
        max_steps=args.steps,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=1e-4,
        eval_strategy="steps",
        eval_steps=20,
        eval_on_start=True,
        save_strategy="no",
    ),
    train_dataset=blocks[:-32],
    eval_dataset=blocks[-32:],
    callbacks=[AutopilotCallback(args.config)],  # the one added line
)
trainer.train()

print(f"Validation loss: {trainer.evaluate()['eval_loss']:.3f}")
