"""Stored responses: chains, references, API keys and the store's bounds."""

import pytest

from berth.config.settings import ServerConfig
from berth.gateway.frontends.responses.store import ResponseStore, StoredResponse
from tests.support.responses import ROUTE, chat_reply, connect, read_response


def create(client, text="Hi", **body):
    return read_response(client.post(ROUTE, json={"input": text, **body}))


def get_code(reply):
    return reply.status_code, reply.json()["error"]["code"]


def make_stored(response_id, previous_id=None, size_bytes=0):
    return StoredResponse(
        response_id, previous_id, [], {f"msg_{response_id}": b""}, bytes(size_bytes)
    )


def test_a_chain_repeats_earlier_items_but_not_their_instructions():
    client, requests = connect(*map(chat_reply, "ABCD"))
    first = create(client, "a", instructions="Old.")
    second = create(client, "b", previous_response_id=first["id"])
    create(client, "c", previous_response_id=second["id"], instructions="New.", store=False)
    create(client, "d", previous_response_id=first["id"])
    assert [message.content for message in requests[2].messages] == ["New.", *"aAbBc"]
    assert [message.content for message in requests[3].messages] == [*"aAd"]


def test_a_response_can_be_read_and_referred_to_until_it_is_deleted():
    client, requests = connect(*map(chat_reply, "ABC"))
    response = create(client)
    url, reference = f"{ROUTE}/{response['id']}", [{"id": response["output"][0]["id"]}]
    assert client.get(url).json() == response
    child = create(client, previous_response_id=response["id"])
    create(client, reference)
    assert requests[2].messages[0].content == "A"

    assert client.delete(url).json()["deleted"] is True
    assert get_code(client.get(url)) == (404, "response_not_found")
    assert get_code(client.post(ROUTE, json={"input": reference})) == (404, "item_not_found")
    continued = client.post(ROUTE, json={"previous_response_id": child["id"]})
    assert get_code(continued) == (400, "previous_response_not_found")


def test_store_false_keeps_nothing():
    client, _ = connect(chat_reply())
    assert client.get(f"{ROUTE}/{create(client, store=False)['id']}").status_code == 404


def test_one_key_cannot_reach_anothers_response():
    client, _ = connect(chat_reply(), config=ServerConfig(api_key=("a", "b"), admin_key="c"))
    client.headers["Authorization"] = "Bearer a"
    response = create(client)
    url = f"{ROUTE}/{response['id']}"
    for key in "bc":
        other = {"Authorization": f"Bearer {key}"}
        replies = [
            client.get(url, headers=other),
            client.get(f"{url}/input_items", headers=other),
            client.delete(url, headers=other),
            client.post(
                ROUTE, json={"input": [{"id": response["output"][0]["id"]}]}, headers=other
            ),
            client.post(ROUTE, json={"previous_response_id": response["id"]}, headers=other),
        ]
        assert [reply.status_code for reply in replies] == [404, 404, 404, 404, 400]
    assert client.get(url).status_code == 200


def test_input_items_come_in_pages():
    client, _ = connect(*map(chat_reply, "AB"))
    response = create(client, "b", previous_response_id=create(client, "a")["id"])
    url = f"{ROUTE}/{response['id']}/input_items"
    page = client.get(url, params={"limit": 2}).json()
    rest = client.get(url, params={"after": page["last_id"]}).json()
    assert (page["has_more"], rest["has_more"]) == (True, False)
    parts = [item["content"][0] for item in page["data"] + rest["data"]]
    assert [part["text"] for part in parts] == [*"bAa"]
    assert parts[0]["type"] == "input_text"
    for name in ("order", "limit", "after"):
        assert client.get(url, params={name: "0"}).json()["error"]["param"] == name


def test_references_cannot_grow_a_request_beyond_the_body_limit():
    client, _ = connect(chat_reply("a" * 1000), config=ServerConfig(max_body_bytes=4096))
    references = [{"type": "item_reference", "id": create(client)["output"][0]["id"]}] * 5
    assert get_code(client.post(ROUTE, json={"input": references})) == (413, "limit_exceeded")


@pytest.mark.parametrize(("max_responses", "size_bytes"), [(3, 0), (100, 2500)])
def test_the_least_recently_used_response_leaves_a_full_store(max_responses, size_bytes):
    store = ResponseStore(max_bytes=9000, max_responses=max_responses)
    for name in "abc":
        store.add(0, make_stored(name, size_bytes=size_bytes))
    store.find_chain(0, "a")
    store.add(0, make_stored("d", size_bytes=size_bytes))
    assert [name for name in "abcd" if store.find(0, name)] == [*"acd"]
    assert store.find_item(0, "msg_b") is None


def test_eviction_takes_a_chain_from_its_end_and_spares_a_quiet_owner():
    store = ResponseStore(max_responses=4)
    store.add(1, make_stored("quiet"))
    for name, previous in (("a", None), ("b", "a"), ("c", "b"), ("d", None)):
        store.add(0, make_stored(name, previous))
    assert [response.id for response in store.find_chain(0, "b")] == ["a", "b"]
    assert store.find(0, "c") is None
    assert store.find(1, "quiet")
