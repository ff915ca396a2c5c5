"""This model's classes are part of megattn, which must be installed."""

from megattn.models.hf import modeling


class MegattnConfig(modeling.MegattnConfig):
    pass


class MegattnForCausalLM(modeling.MegattnForCausalLM):
    config_class = MegattnConfig
