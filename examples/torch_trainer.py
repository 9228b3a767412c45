"""Fine-tunes DistilGPT2 with Hugging Face's Trainer, on collectix.

pip install ./crates/collectix-torch transformers accelerate
torchrun --nproc-per-node 2 examples/torch_trainer.py [BACKEND]
"""

import sys
import tempfile
from pathlib import Path

import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

MODEL = "distilbert/distilgpt2"
TOKENS = 32


def main(backend: str = "collectix") -> None:
    # This is the one line. It comes before `TrainingArguments`, which would make a group of its own.
    dist.init_process_group(backend)

    set_seed(0)
    story = Path(__file__).with_name("story.txt").read_text(encoding="utf-8")
    tokens = AutoTokenizer.from_pretrained(MODEL)(story[:1500]).input_ids
    pieces = [tokens[start : start + TOKENS] for start in range(0, 8 * TOKENS, TOKENS)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            num_train_epochs=3,
            per_device_train_batch_size=2,
            learning_rate=2e-4,
            logging_strategy="epoch",
            save_strategy="no",
            log_level="error",
            disable_tqdm=True,
            ddp_find_unused_parameters=False,
        )
        dataset = [{"input_ids": piece, "labels": piece} for piece in pieces]
        trainer = Trainer(AutoModelForCausalLM.from_pretrained(MODEL), arguments, train_dataset=dataset)
        trainer.train()
    if dist.get_rank() == 0:
        for entry in trainer.state.log_history[:-1]:
            print(f"epoch {entry['epoch']:.0f} on {trainer.args.world_size} ranks  loss {entry['loss']:.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
