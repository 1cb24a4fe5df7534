/* A set of labels. Each is "KEY=VALUE", as users give them. */
#pragma once

#include "layers/store/store.h"

#define MAX_LABELS ((size_t)64)
#define MAX_LABEL_KEY_BYTES ((size_t)255)
#define MAX_LABEL_VALUE_BYTES ((size_t)1024)
#define MAX_LABEL_BYTES (MAX_LABEL_KEY_BYTES + 1 + MAX_LABEL_VALUE_BYTES)

/* Sorted by key, with each key once. */
typedef ARRAY(char *) label_set;

/* Orders two labels by their keys. */
int label_compare(const char *a, const char *b);
/* Adds a copy of @label, in place of one with its key. -EINVAL if it breaks a rule. */
int labels_put(label_set *set, const char *label, struct layerfs_error *err);
int labels_put_all(label_set *set, const label_set *more, struct layerfs_error *err);
/* The same for a list that ends with NULL, or is NULL. One key must not have two values in it. */
int labels_read(label_set *set, const char *const *labels, struct layerfs_error *err);
bool labels_contain(const label_set *set, const char *label);
void labels_free(label_set *set);
