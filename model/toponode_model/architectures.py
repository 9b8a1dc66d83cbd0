"""The eight architectures that the paper compares, with the settings of its Table 2.

The paper is Jinsakul, Tsai, Tsai and Wu, Mathematics 7(12):1170, 2019.
"""

from dataclasses import dataclass
from enum import StrEnum

# The values of `--weights` that are not file names.
IMAGENET_WEIGHTS = "imagenet"
NO_PRETRAINED_WEIGHTS = "none"


class Architecture(StrEnum):
    """A convolutional network architecture that can be trained."""

    VGG16 = "vgg16"
    RESNET50 = "resnet50"
    INCEPTION_V3 = "inceptionv3"
    INCEPTION_RESNET_V2 = "inceptionresnetv2"
    NASNET_LARGE = "nasnetlarge"
    NASNET_MOBILE = "nasnetmobile"
    MOBILENET_V2 = "mobilenetv2"
    XCEPTION = "xception"


@dataclass(frozen=True, kw_only=True)
class PublishedSettings:
    """The input size and the hyperparameters with which the paper trained an architecture."""

    name: str  # As written in the paper and in `keras.applications`.
    size: int  # The side length of the input, in pixels.
    batch_size: int
    optimizer: str
    learning_rate: float
    min_size: int = 32  # The smallest input that the architecture's strides allow.


PUBLISHED_SETTINGS = {
    Architecture.VGG16: PublishedSettings(
        name="VGG16", size=224, batch_size=18, optimizer="sgd", learning_rate=0.01
    ),
    Architecture.RESNET50: PublishedSettings(
        name="ResNet50", size=224, batch_size=24, optimizer="sgd", learning_rate=0.01
    ),
    Architecture.INCEPTION_V3: PublishedSettings(
        name="InceptionV3",
        size=299,
        batch_size=24,
        optimizer="rmsprop",
        learning_rate=0.045,
        min_size=75,
    ),
    Architecture.INCEPTION_RESNET_V2: PublishedSettings(
        name="InceptionResNetV2",
        size=299,
        batch_size=12,
        optimizer="rmsprop",
        learning_rate=0.045,
        min_size=75,
    ),
    Architecture.NASNET_LARGE: PublishedSettings(
        name="NASNetLarge", size=331, batch_size=4, optimizer="sgd", learning_rate=0.01
    ),
    Architecture.NASNET_MOBILE: PublishedSettings(
        name="NASNetMobile", size=224, batch_size=24, optimizer="sgd", learning_rate=0.01
    ),
    Architecture.MOBILENET_V2: PublishedSettings(
        name="MobileNetV2", size=224, batch_size=48, optimizer="rmsprop", learning_rate=0.045
    ),
    Architecture.XCEPTION: PublishedSettings(
        name="Xception", size=299, batch_size=12, optimizer="sgd", learning_rate=0.045
    ),
}
