"""Tiny random checkpoints, built and run by transformers. No width is a multiple of a block or a vector."""

from pydoc_data.topics import topics

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'system' and not loop.first %}"
    "{{ raise_exception('system must come first') }}{% endif %}"
    "{% if message.role in ['system', 'user', 'assistant'] %}"
    "[{{ message.role }}] {{ message.content }}\n{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}[assistant of {{ strftime_now('%Y') }}]{% endif %}"
)
VOCABULARY = 403
CONTEXT = 1024
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 108,
    "intermediate_size": 300,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.15,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
FAMILIES = {
    "llama": {},
    "granitemoe": {
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        "attention_multiplier": 0.11,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "logits_scaling": 1.5,
        "tie_word_embeddings": True,
    },
}


def build(folder, family, dtype=torch.float32, shard_size="1GB", **overrides):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **COMMON | FAMILIES[family] | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    _tokenizer().save_pretrained(folder)
    return folder


def reference_logits(folder):
    """transformers in float32, as a function from tokens to logits."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return torch.no_grad()(lambda tokens: model(torch.tensor([tokens])).logits[0].numpy())


def _tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 3,  # as in real models, the last rows of the head have no token
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([topics["assignment"]], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
