#include "layers/remote/signatures.h"

int signatures_put(struct remote *remote, const struct layerfs_id *id, const signer_list *signers,
		   const struct backoff *policy, struct layerfs_error *err)
{
	for (size_t i = 0; remote->ops->put_signature && i < signers->count; i++) {
		const signer_list one = { &signers->items[i], .count = 1 };
		const struct key_name key = key_name(&signers->items[i].key);
		CLEANUP(freep) char *record = NULL;
		size_t len;
		int ret = signers_format(&one, &record, &len, err)
				  ?: remote->ops->put_signature(remote, id, &key, record, policy,
								err);

		if (ret < 0)
			return error_context(err, ret, "signature");
	}
	return 0;
}

static bool is_among(const signer_list *signers, const struct key_name *key)
{
	for (size_t i = 0; i < signers->count; i++)
		if (strcmp(key_name(&signers->items[i].key).text, key->text) == 0)
			return true;
	return false;
}

/* What is not there, or is no signature, is passed over. */
static int collect_one(struct remote *remote, const struct layerfs_id *id, struct key_name key,
		       signer_list *signers, const struct backoff *policy,
		       struct layerfs_error *err)
{
	CLEANUP(array_freep) byte_list record = { 0 };
	int ret;

	if (!remote->ops->get_signature || is_among(signers, &key))
		return 0;
	ret = RETRY(try, policy, err,
		    remote->ops->get_signature(remote, id, &key, &record, try, err));
	if (ret < 0)
		return backoff_gave_up(ret) ? ret : 0;
	ret = signers_parse(signers, record.items, record.count, id, err);
	return MIN(ret, 0);
}

static int list_keys(struct remote *remote, const struct layerfs_id *id, key_name_list *keys,
		     const struct backoff *policy, struct layerfs_error *err)
{
	struct backoff backoff = backoff_start(policy);
	int ret;

	if (!remote->ops->list_signatures)
		return 0;
	do {
		keys->count = 0;
		ret = remote->ops->list_signatures(remote, id, keys, &backoff, err);
	} while (backoff_retry(&backoff, &ret, err));
	return backoff_gave_up(ret) || ret == -ENOMEM ? ret : 0;
}

int signatures_collect(struct remote *remote, const struct layerfs_id *id,
		       const struct trust *trust, signer_list *signers,
		       const struct backoff *policy, struct layerfs_error *err)
{
	CLEANUP(array_freep) key_name_list keys = { 0 };
	int ret = list_keys(remote, id, &keys, policy, err);

	for (size_t i = 0; ret == 0 && i < MIN(keys.count, MAX_SIGNATURES); i++)
		ret = collect_one(remote, id, keys.items[i], signers, policy, err);
	for (size_t i = 0; ret == 0 && trust && i < trust->count; i++)
		ret = collect_one(remote, id, key_name(&trust->keys[i]), signers, policy, err);
	return ret < 0 ? error_context(err, ret, "signatures") : 0;
}
