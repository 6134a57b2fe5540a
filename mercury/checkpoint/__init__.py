"""Models on disk: Mercury's own exports, and the checkpoints of other model families.

config               `CheckpointConfig`: all that is known of a model but its weights and tokenizer
stored_config        how that is written to `config.json`
export               writing an export, and reading or updating its config
model_card           the `README.md` of an export
loading              opening any checkpoint
location             finding its files, in a folder or on the Hugging Face hub
tensors              copying its tensors into a model
training_checkpoint  reading what a run saves in order to resume
shards               tensors that several ranks write at once
families/            how the config and the tensors of each other family map to Mercury's
"""
