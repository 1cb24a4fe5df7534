/* What an object is called on an encrypted remote, and how large it is there. */
#include "layers/remote/backends/sealed_ops.h"

bool sealed_is_public(struct sealed *sealed, const struct layerfs_id *layer)
{
	LOCK_SCOPE(&sealed->lock);

	return id_list_find(&sealed->public, layer);
}

bool object_is_in(const struct remote_object *object, enum store_area area)
{
	const char *name = store_area_name(area);

	return string_starts(object->path, name) && object->path[strlen(name)] == '/';
}

bool object_owner(const struct remote_object *object, struct layerfs_id *owner)
{
	const char *slash = strchr(object->path, '/');

	return slash && store_name_owner(slash + 1, owner);
}

static void set_owner(struct remote_object *object, const struct layerfs_id *owner)
{
	memcpy(strchr(object->path, '/') + 1, id_hex(owner).text, ID_HEX_DIGITS);
}

int sealed_to_stored(struct sealed *sealed, const struct remote_object *object,
		     struct remote_object *stored, struct layerfs_error *err)
{
	struct layerfs_id owner;
	int ret;

	*stored = *object;
	if (!object_owner(object, &owner))
		return error_set(err, -EINVAL, "'%s' cannot be encrypted", object->path);
	if (object_is_in(object, AREA_LAYERS) && sealed_is_public(sealed, &owner))
		return 0;
	ret = seal_of_id(&sealed->secret, &owner, &stored->seal, err);
	if (ret < 0)
		return ret;
	set_owner(stored, &stored->seal.alias);
	if (!object_is_in(object, AREA_SNAPSHOTS) && object->size != UNKNOWN_SIZE)
		stored->size = sealed_size(object->size);
	return 0;
}

void sealed_describe_as(struct remote_object *object, const struct remote_object *stored)
{
	object->digest = stored->digest;
	object->size = stored->seal.is_set && !object_is_in(stored, AREA_SNAPSHOTS)
			       ? sealed_capacity(stored->size)
			       : stored->size;
}
