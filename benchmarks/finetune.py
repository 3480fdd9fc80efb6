"""Fine-tunes all-MiniLM-L6-v2 with and without `convert`, over three seeds: python -m benchmarks.finetune

The task is to tell which of four topics a sentence is about. Sentences are made from word lists, and one label in ten
is redrawn, so the loss cannot reach zero. A seed fixes the head's weights and the batches; the two sides differ only in
their dropout masks and their rounding.
"""

import random
import statistics
import sys

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import fastreg
from fastreg.bench import report
from fastreg.bench.case import OURS

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SEEDS, STEPS, BATCH, WINDOW = (0, 1, 2), 40, 16, 5
TOPICS = (
    "bread soup cheese oven recipe garlic kitchen pasta butter salad",
    "goal referee stadium tennis coach league match sprint trophy striker",
    "storm rain forecast snow thunder fog drought breeze frost cloud",
    "loan tax invoice bank salary mortgage budget profit pension debt",
)
FRAMES = (
    "We talked about the {} and the {}.",
    "Nobody expected the {} to matter more than the {} did last year.",
    "First the {}, then the {}.",
    "She wrote a long letter about the {}, and a much shorter one about the {}.",
)


def examples(rng, count, tokenizer):
    topics = [rng.randrange(len(TOPICS)) for _ in range(count)]
    texts = [rng.choice(FRAMES).format(*rng.sample(TOPICS[topic].split(), 2)) for topic in topics]
    labels = [rng.randrange(len(TOPICS)) if rng.random() < 0.1 else topic for topic in topics]
    return {**tokenizer(texts, padding=True, return_tensors="pt"), "labels": torch.tensor(labels)}


def finetune(side, seed, tokenizer):
    """The loss of each step, and that on held-out sentences afterwards."""
    torch.manual_seed(seed)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(TOPICS)).train()
    if side == OURS:
        fastreg.convert(model)
    rng, optimizer, losses = random.Random(seed), torch.optim.AdamW(model.parameters(), 1e-4, fused=True), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = model(**examples(rng, BATCH, tokenizer)).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    with torch.no_grad():
        held_out = model.eval()(**examples(random.Random("held out"), 256, tokenizer)).loss.item()
    return {"losses": losses, "held_out": held_out}


def stages(runs):
    """Each seed's mean loss over each few steps, and its held-out loss."""
    found = {
        f"{start + 1}–{start + WINDOW}": [statistics.mean(run["losses"][start : start + WINDOW]) for run in runs]
        for start in range(0, STEPS, WINDOW)
    }
    return found | {"held out": [run["held_out"] for run in runs]}


def main():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    runs = {side: [finetune(side, seed, tokenizer) for seed in SEEDS] for side in ("torch", OURS)}
    rows, agree, ours = [], True, stages(runs[OURS])
    for steps, stock in stages(runs["torch"]).items():
        means, spread = (statistics.mean(stock), statistics.mean(ours[steps])), max(stock) - min(stock)
        agree &= abs(means[0] - means[1]) <= spread
        cells = (f"{value:.3f}" for value in (*means, spread))
        rows.append(dict(zip(("Steps", "torch", OURS, "Range of torch's seeds"), (steps, *cells), strict=True)))
    print(report.markdown(rows))
    return 0 if agree else "the curves differ by more than the seeds do"


if __name__ == "__main__":
    sys.exit(main())
