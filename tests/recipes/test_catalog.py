from dataclasses import replace

import pytest

from binfeed.core.errors import BinfeedError, UsageError
from binfeed.recipes.catalog import BUILT_IN, find_recipe, recipe_from_timm_config
from binfeed.recipes.recipe import ImageRecipe
from tests.support.images import save_picture
from tests.support.reference import assert_both_paths_give


@pytest.mark.parametrize("name", ["volo", "resnet50", "resnet18"])
def test_a_built_in_recipe_is_that_of_timms_default_weights(name):
    import timm

    recipe = BUILT_IN[name]
    config = timm.models.get_pretrained_cfg(recipe.model.partition(".")[0])
    assert f"{config.architecture}.{config.tag}" == recipe.model
    assert replace(recipe_from_timm_config(recipe.model, config.to_dict()), name=name) == recipe


def test_every_distinct_kind_of_timm_recipe(tmp_path):
    import timm
    from PIL import Image

    kinds = {}
    for name in timm.list_pretrained():
        config = timm.models.get_pretrained_cfg(name)
        channels, height, width = config.input_size
        if channels == 3:
            kinds.setdefault(
                (config.crop_mode, config.interpolation, height == width, config.crop_pct > 1), name
            )
    assert {kind[0] for kind in kinds} == {"center", "squash", "border"}
    path = save_picture(tmp_path / "a.jpg", 333, 250)
    for name in kinds.values():
        config = timm.data.resolve_data_config(pretrained_cfg=timm.models.get_pretrained_cfg(name).to_dict())
        expected = timm.data.create_transform(**config)(Image.open(path)).numpy()
        assert_both_paths_give(expected, path, find_recipe(f"timm:{name}"))


def test_unknown_names_get_a_way_out():
    with pytest.raises(UsageError, match="timm:NAME"):
        find_recipe("vit_base_patch16_224")
    with pytest.raises(BinfeedError, match=r"Did you mean resnet34"):
        find_recipe("timm:resnt34")


def test_a_recipe_survives_json():
    recipe = ImageRecipe(name="mine", size=(10, 20), dtype="uint8", channel_order="bgr")
    assert ImageRecipe.from_json(recipe.to_json()) == recipe
    assert ImageRecipe.from_json({"kind": "another"}) is None
