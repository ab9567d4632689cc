"""Short fine-tunes of two real models under the Trainer, which download by name."""

from benchmarks.mistakes.loops import CONFIG

_SUBJECTS = ("The film", "This book", "Our dinner", "The concert", "My commute", "Her lecture")
_VERDICTS = ("was dull and far too long.", "was a delight.", "went badly.", "could not be better.")
TEXTS = [
    (f"{s} {verdict}", index % 2) for s in _SUBJECTS for index, verdict in enumerate(_VERDICTS)
]


def distilgpt2_lora(run_dir):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    name = "distilbert/distilgpt2"
    lora = LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.05, fan_in_fan_out=True)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), lora)
    return _train(model, name, lambda ids, label: ids, 5e-4, run_dir)


def distilbert(run_dir):
    from transformers import AutoModelForSequenceClassification

    name = "distilbert/distilbert-base-uncased"
    model = AutoModelForSequenceClassification.from_pretrained(name)
    return _train(model, name, lambda ids, label: label, 3e-5, run_dir)


def _train(model, name, labels, rate, run_dir):
    from transformers import AutoTokenizer, Trainer, TrainingArguments

    from autopilot.integrations.transformers import AutopilotCallback

    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows = []
    for text, label in TEXTS:
        encoded = tokenizer(text, padding="max_length", max_length=12, truncation=True)
        rows.append({**encoded, "labels": labels(encoded["input_ids"], label)})
    arguments = TrainingArguments(
        f"{run_dir}-trainer",
        per_device_train_batch_size=2,
        num_train_epochs=4,
        learning_rate=rate,
        warmup_steps=4,
        eval_strategy="epoch",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    callback = AutopilotCallback(CONFIG, run_dir)
    data = {"train_dataset": rows[4:], "eval_dataset": rows[:4]}
    Trainer(model, arguments, callbacks=[callback], **data).train()
    return callback.pilot


FINETUNES = (distilgpt2_lora, distilbert)
