"""python tune.py HuggingFaceTB/SmolLM2-135M-Instruct conversations.jsonl adapters"""

import json
import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import gpipe

name, conversations, folder = sys.argv[1:]
tokenizer, module = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
chats = [json.loads(line)["messages"] for line in Path(conversations).read_bytes().splitlines()]
samples = tokenizer.apply_chat_template(chats)["input_ids"]
example = {"input_ids": [[0] * (max(map(len, samples)) + 50), [0], [0], [0]]}
module.float().train()
model = gpipe.compile(module, example, loss="causal-lm", lora="*_proj.*", generate=True, lr=2e-3)
for start in 20 * list(range(0, len(samples), model.batch)):
    print(f"loss {model.step(input_ids=samples[start : start + model.batch]):.3f}")

prompt = tokenizer.apply_chat_template(chats[0][:-1], add_generation_prompt=True)["input_ids"]
stop = tokenizer.eos_token_id
for _, token in model.generate([prompt], max_new_tokens=50, stop_token=stop, stream=True):
    print(tokenizer.decode(token, skip_special_tokens=True), end="", flush=True)
model.save_adapters(folder)
