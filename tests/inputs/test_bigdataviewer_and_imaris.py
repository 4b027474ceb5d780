"""BigDataViewer and Imaris."""

import itertools
import os
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest

import haloconv as hc
from tests.helpers import IDENTITY, plan
from tests.inputs.reading import assert_filters, assert_holds, axes, notes
from tests.inputs.test_n5_and_precomputed import save_n5

pytestmark = pytest.mark.usefixtures("folder")


def save_xml(loader, path, setups, times):
    """Each setup is its channel and its tile."""
    views = "".join(
        f"""<ViewSetup><id>{number}</id><size>30 20 4</size>
        <voxelSize><unit>µm</unit><size>0.5 0.25 2</size></voxelSize>
        <attributes><channel>{channel}</channel><tile>{tile}</tile></attributes></ViewSetup>"""
        for number, (channel, tile) in enumerate(setups)
    )
    Path("in.xml").write_text(
        f"""<?xml version="1.0" encoding="UTF-8"?>
        <SpimData version="0.2"><BasePath type="relative">.</BasePath><SequenceDescription>
        <ImageLoader format="bdv.{loader}"><{loader} type="relative">{path}</{loader}></ImageLoader>
        <ViewSetups>{views}<Attributes name="channel">
        <Channel><id>0</id><name>488</name></Channel><Channel><id>1</id><name>561</name></Channel>
        </Attributes></ViewSetups>
        <Timepoints type="range"><first>0</first><last>{times - 1}</last></Timepoints>
        </SequenceDescription></SpimData>"""
    )


@pytest.fixture
def views(rng):
    """By time and setup. Most values are too large for int16."""
    values = rng.integers(20000, 65535, (2, 4, 4, 20, 30), "u2")
    with h5py.File("in.h5", "w") as file:
        for setup in range(4):
            file[f"s{setup:02}/resolutions"] = [[1.0, 1, 1], [2, 2, 1]]
            file[f"s{setup:02}/subdivisions"] = [[16, 16, 2]] * 2
        for time, setup, level in itertools.product(range(2), range(4), range(2)):
            cells = values[time, setup, :, :: level + 1, :: level + 1].view("i2")
            file.create_dataset(f"t{time:05}/s{setup:02}/{level}/cells", data=cells, chunks=(2, 8, 8), compression=1)
    save_xml("hdf5", "in.h5", [(0, 0), (1, 0), (0, 1), (1, 1)], 2)
    return values


def test_bigdataviewer(client, views):
    with pytest.raises(hc.JobError, match=r"series: 1  \(setup 2 and 3, 4x20x30, tile 1\)"):
        plan(IDENTITY, "in.xml")
    tile = {"path": "in.xml", "series": 1}
    assert axes(tile) == ["t time", "c channel 488 561", "z space 2 µm", "y space 0.25 µm", "x space 0.5 µm"]
    assert_filters(client, tile, views[:, 2:], block=32)
    coarse = {"path": "in.h5", "series": 0, "level": 1}
    assert axes(coarse)[2:] == ["z space 2 µm", "y space 0.5 µm", "x space 1 µm"]
    assert_holds(coarse, views[:, :2, :, ::2, ::2])


def test_bigdataviewer_without_its_xml(views):
    assert_holds({"path": "in.h5", "variable": "t00001/s02/0/cells"}, views[1, 2])
    os.remove("in.xml")
    assert_holds({"path": "in.h5", "series": 3}, views[:, 3])
    assert "no voxel size" in notes({"path": "in.h5", "series": 3})


def test_bigdataviewer_in_parts(views):
    with h5py.File("in.h5", "r+") as file, h5py.File("in-01.h5", "w") as part:
        file.copy("t00001", part)
        del file["t00001"]
        file["t00001"] = h5py.ExternalLink("in-01.h5", "t00001")
    assert_holds({"path": "in.xml", "series": 0}, views[:, :2])
    os.remove("in-01.h5")
    with pytest.raises(hc.JobError, match="lacks t00001/s00/0/cells, or the file that holds it"):
        plan(IDENTITY, {"path": "in.xml", "series": 0})


def test_bigdataviewer_stays_in_its_folder():
    save_xml("hdf5", "../in.h5", [(0, 0)], 1)
    with pytest.raises(hc.JobError, match="lies outside its folder"):
        plan(IDENTITY, "in.xml")


def test_bigdataviewer_in_n5(rng):
    values = rng.integers(0, 65535, (2, 2, 4, 20, 30), "u2")
    for time, setup in itertools.product(range(2), range(2)):
        save_n5(f"in.n5/setup{setup}/timepoint{time}/s0", values[time, setup], block=16)
    save_xml("n5", "in.n5", [(0, 0), (1, 0)], 2)
    assert axes("in.n5")[:3] == ["t time", "c channel 488 561", "z space 2 µm"]
    assert_holds("in.xml", values)
    with pytest.raises(hc.JobError, match=r"overlaps the input, .*in\.n5"):
        plan(IDENTITY, "in.xml", {"path": "in.n5/out.zarr"})


def set_texts(group, **attributes):
    for name, value in attributes.items():
        group.attrs[name] = np.frombuffer(str(value).encode(), "S1")


@pytest.mark.parametrize("compression", ["gzip", hdf5plugin.LZ4()])
def test_imaris(client, rng, compression):
    values = rng.integers(1, 4000, (2, 2, 3, 50, 50), "u2")
    with h5py.File("in.ims", "w") as file:
        for level, time, channel in itertools.product(range(2), repeat=3):
            volume = values[time, channel, :, :: level + 1, :: level + 1]
            group = file.create_group(f"DataSet/ResolutionLevel {level}/TimePoint {time}/Channel {channel}")
            padded = group.create_dataset("Data", (4, 64, 64), "u2", chunks=(4, 32, 32), compression=compression)
            padded[tuple(map(slice, volume.shape))] = volume
            set_texts(group, **{f"ImageSize{name}": n for name, n in zip("ZYX", volume.shape)})
        info = file.create_group("DataSetInfo")
        ends = {"ExtMin0": 10, "ExtMax0": 35, "ExtMin1": 0, "ExtMax1": 10, "ExtMin2": -3, "ExtMax2": 3}
        set_texts(info.create_group("Image"), Unit="um", **ends)
        set_texts(info.create_group("Channel 0"), Name="DAPI")
        set_texts(info.create_group("Channel 1"), Name="GFP")
        times = {"TimePoint1": "2024-03-01 10:00:00.000", "TimePoint2": "2024-03-01 10:00:30.000"}
        set_texts(info.create_group("TimeInfo"), **times)
    assert axes("in.ims") == ["t time 30 s", "c channel DAPI GFP", "z space 2 um", "y space 0.2 um", "x space 0.5 um"]
    assert_filters(client, "in.ims", values, block=32)
    coarse = {"path": "in.ims", "level": 1}
    assert axes(coarse)[2:] == ["z space 2 um", "y space 0.4 um", "x space 1 um"]
    assert_holds(coarse, values[..., ::2, ::2])
    assert_holds({"path": "in.ims", "variable": "DataSet/ResolutionLevel 0/TimePoint 1/Channel 0/Data"}, values[1, 0])
