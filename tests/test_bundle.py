def test_training_twice_with_one_seed_writes_the_same_bytes(project, foe, tmp_path):
    assert foe("train", project.records, "-c", project.config, "-o", tmp_path).status == 0
    files = {path.name: path.read_bytes() for path in project.bundle.iterdir()}
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == files
