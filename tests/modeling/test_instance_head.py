import pytest
import torch
from torch.testing import assert_close

from grounding.modeling.instance_head import RegionGeometry
from grounding.training.losses import compute_region_losses
from grounding.training.targets import InstanceTargets, RegionTargets
from grounding.utils.boxes import box_iou
from helpers.models import WIDTH, create_small_model, make_random_embedding, perturb_weights


def create_region_head():
    return create_small_model("lspn", use_region_head=True, class_names=("cup",)).region_head


@pytest.mark.slow
def test_class_embedding_learns_its_class_and_affects_no_other_query():
    region_head, image = create_region_head().eval(), make_random_embedding(0)
    queries, class_indices = torch.eye(WIDTH)[:2], torch.tensor([0, -1])
    instance_targets = InstanceTargets(
        [image],
        queries[None, :1],
        class_indices[None, :1],
        torch.ones(1, 1),
        image.boxes[None, [7]],
        class_indices[None, :1],
        torch.tensor([True]),
    )
    targets = RegionTargets(instance_targets, None, None)

    def detect_instances():
        states = region_head.compute_region_features(image).states
        return region_head.instance_head(states, queries, class_indices, 25)

    before = detect_instances()
    optimizer = torch.optim.Adam(region_head.instance_head.class_embeddings.parameters(), 0.05)
    for _ in range(120):
        optimizer.zero_grad()
        sum(compute_region_losses(region_head, targets).values()).backward()
        optimizer.step()
    after = detect_instances()
    top_index = after.logits[0].argmax()
    assert min(after.logits[0, top_index], after.presence_logits[0]) > 0
    assert box_iou(after.boxes[0, top_index], image.boxes[7]) > 0.5
    assert torch.equal(after.logits[1], before.logits[1])


def test_stacked_images_match_single_images():
    head = perturb_weights(create_region_head()).instance_head
    geometries = [head.compute_geometry(make_random_embedding(seed)) for seed in range(3)]
    queries, class_indices = torch.randn(3, 2, WIDTH), torch.tensor([[0, -1], [-1, -1], [-1, 0]])
    fields = zip(*(vars(geometry).values() for geometry in geometries), strict=True)
    stacked = head(head.encode_regions(RegionGeometry(*map(torch.stack, fields))), queries, class_indices, 9)
    for index, geometry in enumerate(geometries):
        single = head(head.encode_regions(geometry), queries[index], class_indices[index], 9)
        for name, expected in vars(single).items():
            assert_close(getattr(stacked, name)[index], expected, atol=1e-4, rtol=1e-4)
