#include "layers/remote/backends/sealed.h"

#include "layers/remote/backends/sealed_ops.h"
#include "layers/store/envelope.h"

static void sealed_close(struct remote *remote)
{
	struct sealed *sealed = sealed_of(remote);

	remote->http = NULL; /* borrowed */
	secret_wipe(&sealed->secret);
	free(sealed->public.items);
	manifest_free(sealed->resolved);
}

struct remote *remote_plain(struct remote *remote)
{
	return remote->ops->close == sealed_close ? sealed_of(remote)->plain : remote;
}

int sealed_remote_set_public(struct remote *remote, const id_list *layers,
			     struct layerfs_error *err)
{
	struct sealed *sealed = sealed_of(remote);
	LOCK_SCOPE(&sealed->lock);

	sealed->is_public_fixed = true;
	sealed->public.count = 0;
	for (size_t i = 0; i < layers->count; i++)
		if (array_push(&sealed->public, layers->items[i]) < 0)
			return error_no_memory(err);
	return 0;
}

int remote_seal_of(struct remote *remote, const struct layerfs_id *id, struct seal *seal,
		   struct layerfs_error *err)
{
	*seal = (struct seal){ .alias = *id };
	if (!remote_is_sealed(remote) || sealed_is_public(sealed_of(remote), id))
		return 0;
	return seal_of_id(&sealed_of(remote)->secret, id, seal, err);
}

bool sealed_remote_lacks_key(struct remote *remote, const struct layerfs_id *alias,
			     const byte_list *envelope)
{
	CLEANUP(array_freep) id_list names = { 0 };
	struct seal seal;

	return seal_of_alias(&sealed_of(remote)->secret, alias, &seal, NULL) == 0 &&
	       envelope_parse(envelope->items, envelope->count, &seal, &names, NULL) == -ENOKEY;
}

static void sealed_forget(struct remote *remote)
{
	struct remote *plain = remote_plain(remote);

	plain->ops->forget(plain);
}

static int sealed_ping(struct remote *remote, struct backoff *backoff, struct layerfs_error *err)
{
	struct remote *plain = remote_plain(remote);

	return plain->ops->ping(plain, backoff, err);
}

static struct remote_ops ops_around(const struct remote_ops *plain)
{
	return (struct remote_ops){
		.close = sealed_close,
		.resolve = sealed_resolve,
		.resolve_sole = plain->resolve_sole ? sealed_resolve_sole : NULL,
		.forget = plain->forget ? sealed_forget : NULL,
		.ping = sealed_ping,
		.get = sealed_get,
		.read = sealed_read,
		.check_parts = plain->check_parts ? sealed_check_parts : NULL,
		.begin_push = plain->put ? sealed_begin_push : NULL,
		.put = plain->put ? sealed_put : NULL,
		.mount_blob = plain->mount_blob ? sealed_mount_blob : NULL,
		.commit = plain->put ? sealed_commit : NULL,
		.put_signature = plain->put ? sealed_put_signature : NULL,
		.get_signature = plain->get_signature ? sealed_get_signature : NULL,
		.list_signatures = plain->list_signatures ? sealed_list_signatures : NULL,
	};
}

int sealed_remote_open(struct remote *plain, const struct secret *secret, struct remote **out,
		       struct layerfs_error *err)
{
	struct sealed *sealed = malloc(sizeof(*sealed));
	char *location = strdup(plain->location);

	if (!sealed || !location) {
		free(sealed);
		free(location);
		return error_no_memory(err);
	}
	*sealed = (struct sealed){
		.remote = { &sealed->ops, plain->kind, location, .http = plain->http },
		.ops = ops_around(plain->ops),
		.plain = plain,
		.secret = *secret,
		.lock = PTHREAD_MUTEX_INITIALIZER,
	};
	*out = &sealed->remote;
	return 0;
}
