"""Write a random Qwen3.5 of about 200M parameters, with SmolLM2's tokenizer, for benchmarks.speed.

python -m benchmarks.random_qwen3_5 FOLDER [--shape narrow]
python -m benchmarks.speed gsm8k_train.jsonl lora --model FOLDER
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3_5TextConfig

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Qwen3.5-0.8B's heads, which both shapes keep.
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
SHAPES = {
    "shallow": {
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 8,
    },  # a third of its layers
    "narrow": {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 24},  # half of its width
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder")
    parser.add_argument("--shape", choices=SHAPES, default="shallow")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    config = Qwen3_5TextConfig(
        vocab_size=len(tokenizer), tie_word_embeddings=True, **HEADS, **SHAPES[args.shape]
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(args.folder)
    tokenizer.save_pretrained(args.folder)
    print(f"{model.num_parameters():,} parameters")


if __name__ == "__main__":
    main()
