#include "layers/records/labels.h"

int layerfs_label_check(const char *label, struct layerfs_error *err)
{
	const size_t key_len = strcspn(label, "=");

	if (key_len == 0 || !label[key_len])
		return error_set(err, -EINVAL, "a label is KEY=VALUE, not '%.200s'", label);
	if (key_len > MAX_LABEL_KEY_BYTES)
		return error_set(err, -EINVAL,
				 "label '%.32s...' has a key longer than the limit of %zu bytes",
				 label, MAX_LABEL_KEY_BYTES);
	if (strlen(label + key_len + 1) > MAX_LABEL_VALUE_BYTES)
		return error_set(err, -EINVAL,
				 "label '%.32s...' has a value longer than the limit of %zu bytes",
				 label, MAX_LABEL_VALUE_BYTES);
	return 0;
}

int label_compare(const char *a, const char *b)
{
	const size_t a_len = strcspn(a, "="), b_len = strcspn(b, "=");

	return memcmp(a, b, MIN(a_len, b_len)) ?: (a_len > b_len) - (a_len < b_len);
}

int labels_put(label_set *set, const char *label, struct layerfs_error *err)
{
	size_t place = 0;
	bool replaces;
	char *copy;

	if (layerfs_label_check(label, err) < 0)
		return -EINVAL;
	while (place < set->count && label_compare(set->items[place], label) < 0)
		place++;
	replaces = place < set->count && label_compare(set->items[place], label) == 0;
	if (!replaces && set->count == MAX_LABELS)
		return error_set(err, -EINVAL, "a tag has at most %zu labels, its limit",
				 MAX_LABELS);
	copy = array_reserve(set, 1) < 0 ? NULL : strdup(label);
	if (!copy)
		return error_no_memory(err);
	if (replaces)
		free(set->items[place]);
	else
		memmove(&set->items[place + 1], &set->items[place],
			(set->count++ - place) * sizeof(copy));
	set->items[place] = copy;
	return 0;
}

int labels_put_all(label_set *set, const label_set *more, struct layerfs_error *err)
{
	int ret = 0;

	for (size_t i = 0; ret == 0 && i < more->count; i++)
		ret = labels_put(set, more->items[i], err);
	return ret;
}

int labels_read(label_set *set, const char *const *labels, struct layerfs_error *err)
{
	int ret = 0;

	for (const char *const *label = labels; ret == 0 && label && *label; label++)
		ret = labels_put(set, *label, err);
	for (const char *const *label = labels; ret == 0 && label && *label; label++)
		if (!labels_contain(set, *label))
			ret = error_set(err, -EINVAL, "label '%.*s' is given two values",
					(int)strcspn(*label, "="), *label);
	return ret;
}

bool labels_contain(const label_set *set, const char *label)
{
	for (size_t i = 0; i < set->count; i++)
		if (strcmp(set->items[i], label) == 0)
			return true;
	return false;
}

void labels_free(label_set *set)
{
	for (size_t i = 0; i < set->count; i++)
		free(set->items[i]);
	free(set->items);
	*set = (label_set){ 0 };
}
