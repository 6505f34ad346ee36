import logging

import torch

from grounding.backbones.registry import BackboneConfig, load_backbone


def test_load_backbone_loads_and_logs_once(tmp_path, caplog):
    glove_path = tmp_path / "glove.txt"
    glove_path.write_text("dog 1 2\n")
    config, device = BackboneConfig(name="anchors", glove=str(glove_path)), torch.device("cpu")
    with caplog.at_level(logging.INFO, "grounding"):
        assert load_backbone(config, device) is load_backbone(config, device)
    (message,) = caplog.messages
    assert message.startswith("Loaded the backbone 'anchors' on cpu in ")
