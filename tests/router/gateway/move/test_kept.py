from router.gateway.move.kept import KeptRoom


def test_a_key_leaves_as_much_room_as_it_takes():
    room = KeptRoom()
    taken = {key: sum(room.take(key, 10, 1000) for _ in range(100)) for key in "abc"}
    assert taken == {"a": 50, "b": 25, "c": 12}
    room.give_back("a", 500)
    assert room.take("c", 200, 1000) and room.total == 570


def test_a_lone_client_has_all_of_it():
    room = KeptRoom()
    assert sum(room.take(None, 10, 1000) for _ in range(200)) == 100
