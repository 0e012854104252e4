"""Fine-tune with Trainer and LoRA. The prompts are masked, so their tokens never reach the output layer."""

import tempfile

from peft import LoraConfig, get_peft_model
from text import passages
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

from crossent_triton import hf

NAME = "distilbert/distilgpt2"
tokenizer = AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
model = hf.patch(AutoModelForCausalLM.from_pretrained(NAME), loss_only_eval=True)
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True))


def example(title, paragraph):
    prompt = tokenizer(f"Question: What does Python's manual say under '{title}'?\nAnswer:").input_ids
    answer = tokenizer(" " + paragraph[:400]).input_ids[:32]
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


examples = [example(*passage) for passage in passages()]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=12,
        learning_rate=2e-3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        prediction_loss_only=True,
        dataloader_pin_memory=False,
        save_strategy="no",
        report_to=[],
    )
    trainer = Trainer(model, arguments, DataCollatorForSeq2Seq(tokenizer), examples[16:], examples[:16])
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
print(f"held-out loss: {before:.3f} before, {after:.3f} after")
assert after < before
