"""The model class that `patched-0.2.0.pt` names. Its name and its module must stay as they are."""

import transformers


class StoredLlama(transformers.LlamaForCausalLM):
    """A tiny Llama whose pickle holds only the attributes that `hf.patch` added to it.

    A whole pickled Llama would hold the private state of one release of transformers, and might not open under the
    next. This one is built anew when it is loaded, with random weights, and then gets those attributes back.
    """

    def __init__(self):
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        super().__init__(transformers.LlamaConfig(vocab_size=101, use_cache=False, initializer_range=0.5, **sizes))

    def __reduce__(self):
        usual = vars(StoredLlama())
        added = {name: value for name, value in vars(self).items() if name not in usual}
        return StoredLlama, (), added
