"""Session fixtures for the synthetic shop model."""

import pytest
import synthetic_models

from trailvec.model.finalization import finalize_model
from trailvec.settings import Settings


@pytest.fixture(scope="session")
def plain_model():
    """The shop model without a catalog."""
    return synthetic_models.build_shop_model()


@pytest.fixture(scope="session")
def catalog_model(plain_model):
    """The shop model with a catalog that includes cold-start items."""
    return finalize_model(plain_model, Settings(), synthetic_models.build_shop_catalog(plain_model))


@pytest.fixture(scope="session")
def model_directory(catalog_model, tmp_path_factory):
    """The directory to which catalog_model is saved."""
    directory = tmp_path_factory.mktemp("models") / "shop"
    catalog_model.save(directory)
    return directory
