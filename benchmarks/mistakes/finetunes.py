"""Short fine-tunes of real models, which download by name.

Two need libraries of their own: `pip install timm sentence-transformers`.
"""

import torch
import torch.nn.functional as F

import autopilot
from benchmarks.mistakes.loops import CONFIG

_QUIET = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
_SUBJECTS = ("The film", "This book", "Our dinner", "The concert", "My commute", "Her lecture")
_VERDICTS = ("was dull and far too long.", "was a delight.", "went badly.", "could not be better.")
TEXTS = [
    (f"{s} {verdict}", index % 2) for s in _SUBJECTS for index, verdict in enumerate(_VERDICTS)
]


def distilgpt2(run_dir, adapt=lambda model: model, rate=5e-5):
    from transformers import AutoModelForCausalLM

    name = "distilbert/distilgpt2"
    model = adapt(AutoModelForCausalLM.from_pretrained(name))
    return _train(model, name, lambda ids, label: ids, rate, run_dir)


def distilgpt2_lora(run_dir):
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.05, fan_in_fan_out=True)
    return distilgpt2(run_dir, lambda model: get_peft_model(model, lora), 5e-4)


def distilbert(run_dir):
    from transformers import AutoModelForSequenceClassification

    name = "distilbert/distilbert-base-uncased"
    model = AutoModelForSequenceClassification.from_pretrained(name)
    return _train(model, name, lambda ids, label: label, 3e-5, run_dir)


def t5(run_dir):
    """It learns to repeat its input, which makes its labels look unshifted."""
    from transformers import AutoModelForSeq2SeqLM

    name = "google-t5/t5-small"
    model = AutoModelForSeq2SeqLM.from_pretrained(name)
    return _train(model, name, lambda ids, label: ids, 1e-4, run_dir)


def timm_resnet(run_dir):
    """In a plain loop, with a new head, on scikit-learn's digits."""
    import timm
    from sklearn.datasets import load_digits

    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = F.interpolate(pixels.float().view(-1, 1, 8, 8) / 8 - 1, 32).expand(-1, 3, -1, -1)
    rows = torch.utils.data.TensorDataset(images[:160], labels[:160])
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    with autopilot.wrap(model, optimizer, config=CONFIG, run_dir=run_dir) as pilot:
        for _ in range(4):
            model.train()
            for x, y in torch.utils.data.DataLoader(rows, 16, shuffle=True):
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
            with torch.no_grad():
                pilot.observe(val_loss=F.cross_entropy(model.eval()(images[-32:]), labels[-32:]))
    return pilot


def sentence_transformer(run_dir):
    """With the other pairs of the batch as negatives."""
    import sentence_transformers as st
    from datasets import Dataset
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    from autopilot.integrations.transformers import AutopilotCallback

    model = st.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    texts = [text for text, _ in TEXTS]
    pairs = Dataset.from_dict({"anchor": texts, "positive": [f"I think: {t}" for t in texts]})
    arguments = st.SentenceTransformerTrainingArguments(
        f"{run_dir}-trainer", per_device_train_batch_size=6, num_train_epochs=10, **_QUIET
    )
    callback, loss = AutopilotCallback(CONFIG, run_dir), MultipleNegativesRankingLoss(model)
    st.SentenceTransformerTrainer(model, arguments, pairs, loss=loss, callbacks=[callback]).train()
    return callback.pilot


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
        per_device_train_batch_size=4,
        num_train_epochs=4,
        learning_rate=rate,
        warmup_steps=4,
        eval_strategy="epoch",
        **_QUIET,
    )
    callback = AutopilotCallback(CONFIG, run_dir)
    data = {"train_dataset": rows[4:], "eval_dataset": rows[:4]}
    Trainer(model, arguments, callbacks=[callback], **data).train()
    return callback.pilot


FINETUNES = (distilgpt2, distilgpt2_lora, distilbert, t5, timm_resnet, sentence_transformer)
