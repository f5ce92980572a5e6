"""Write a dataset in TFDS's format."""

import argparse

from yolo_jax.cli.flags import add_data


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_data(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new folder; `--data DIR` then opens it")


def run(arguments: argparse.Namespace) -> None:
    from yolo_jax.data.convert import write_tfds
    from yolo_jax.data.sources import open_dataset

    dataset = open_dataset(arguments.data, arguments.data_dir)
    splits = {name: dataset.split(name) for name in dataset.split_names}
    write_tfds(splits, arguments.out)
    print(f"{arguments.out}: {', '.join(f'{len(split)} images in {name}' for name, split in splits.items())}")
