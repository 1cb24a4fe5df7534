#include "layers/remote/wrong_key.h"

#include "layers/remote/backends/sealed.h"
#include "layers/remote/survey.h"
#include "layers/store/envelope.h"

/* Each costs a request. A remote with more has many tenants, one of whom may have none left. */
#define MAX_TRIED 64

static int list_snapshots(struct remote *plain, id_list *ids, const struct backoff *policy)
{
	const enum store_area area = plain->kind == REMOTE_OCI ? AREA_TAGS : AREA_SNAPSHOTS;
	CLEANUP(array_freep) entry_list entries = { 0 };
	int ret = plain->ops->list ? plain->ops->list(plain, area, "", &entries, policy, NULL) : 0;

	for (size_t i = 0; ret == 0 && i < entries.count; i++) {
		const char *name = entries.items[i].name;
		struct layerfs_id id;

		if (area == AREA_TAGS ? tag_kind(name, &id) == TAG_OF_ID : id_from_hex(&id, name))
			ret = array_push(ids, id);
	}
	id_list_sort(ids);
	return ret;
}

/* One try. 1 if it is encrypted and @remote has no key for it, 0 if it is in the clear. */
static int is_locked(struct remote *remote, const struct layerfs_id *name, struct backoff *backoff)
{
	struct remote *plain = remote_plain(remote);
	CLEANUP(inventory_free) struct inventory inventory = { 0 };
	CLEANUP(array_freep) byte_list text = { 0 };
	struct remote_object object;
	int ret = plain->ops->resolve(plain, "", name, &inventory, backoff, NULL);

	inventory_find(&inventory, AREA_SNAPSHOTS, name, &object);
	if (ret == 0)
		ret = plain->ops->get(plain, &object, envelope_limit(), &text, backoff, NULL);
	if (ret < 0 || !is_envelope(text.items, text.count))
		return ret;
	return remote == plain || sealed_remote_lacks_key(remote, name, &text) ? 1 : -ENOENT;
}

/* It goes by lists: to ask for a secret ID would tell it. */
int blame_key(struct remote *remote, const struct layerfs_id *pin, const struct backoff *policy,
	      struct layerfs_error *err)
{
	const bool has_key = remote_is_sealed(remote);
	CLEANUP(array_freep) id_list ids = { 0 };
	struct backoff backoff = backoff_start(policy);
	size_t locked = 0;

	if (list_snapshots(remote_plain(remote), &ids, policy) < 0)
		return -ENOENT;
	if (has_key && id_list_find(&ids, pin))
		return error_set(err, -ENOKEY,
				 "it is not encrypted, so it takes no key (--secret)");
	for (size_t i = 0; ids.count <= MAX_TRIED && i < ids.count; i++) {
		const int ret = is_locked(remote, &ids.items[i], &backoff);

		if (ret < 0 || (ret == 0 && !has_key))
			return -ENOENT;
		locked += (size_t)ret;
	}
	if (locked == 0)
		return -ENOENT;
	return error_set(
		err, -ENOKEY, "%s: %s", remote->location,
		has_key ? "wrong key: no snapshot there was encrypted with this secret"
			: "all its snapshots are encrypted; give the key with --secret FILE");
}
