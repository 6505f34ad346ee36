import js from "@eslint/js";
import { defineConfig } from "eslint/config";
import globals from "globals";

export default defineConfig([
  js.configs.recommended,
  { rules: { eqeqeq: "error", "no-shadow": "error", "no-var": "error", "prefer-const": "error" } },
  { files: ["grounding/ui/static/modules/*.js"], languageOptions: { globals: globals.browser } },
  { files: ["tests/ui/modules/*.js"], languageOptions: { globals: globals.node } },
]);
